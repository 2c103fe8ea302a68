"""A real MinIO on loopback, which a test may stop and start again."""

import secrets
import shutil

import pytest

from eval.faulty_store import KEY, SECRET, Minio
from refine_core.storage.s3 import S3Store


class MinioServer(Minio):
    def start(self):
        if not shutil.which("minio"):
            pytest.skip("there is no `minio` on the PATH")
        return super().start()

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
