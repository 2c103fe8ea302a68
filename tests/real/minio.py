"""A real MinIO on loopback, which a test may stop and start again."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import time

import pytest

from refine_core.config.ranks import free_port
from refine_core.storage.s3 import S3Store

KEY, SECRET = "tester", "not-to-be-logged"


class MinioServer:
    def __init__(self, folder, scheme="http", **env):
        self._program = shutil.which("minio") or pytest.skip("there is no `minio` on the PATH")
        self._folder, self._port, self._env = folder, free_port(), env
        self.url = f"{scheme}://127.0.0.1:{self._port}"

    def start(self):
        address = f"127.0.0.1:{self._port}"
        own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        own |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        folders = ["--certs-dir", self._folder / "certs", self._folder / "data"]
        self._process = subprocess.Popen(
            [self._program, "server", "--quiet", "--address", address, *folders],
            env=os.environ | own | self._env,
            stdout=subprocess.DEVNULL,
        )
        while True:
            assert self._process.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return self
            time.sleep(0.05)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def stop(self, *_):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, stop

    def bucket(self, monkeypatch):
        """Point the environment at this server, and return a new, empty bucket."""
        monkeypatch.setenv("AWS_ENDPOINT_URL", self.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        store = S3Store(f"s3://test-{secrets.token_hex(4)}")
        store.connection.call(
            store.uri(), lambda: store.connection.client.make_bucket(store.bucket)
        )
        return store
