"""A real MinIO on loopback, which a test may stop and start again."""

import secrets
import shutil

import pytest
from minio import MinioAdmin
from minio.credentials import StaticProvider
from urllib3.exceptions import MaxRetryError

from eval.faulty_store import KEY, SECRET, Minio
from refine_core.retries import retry
from refine_core.storage.s3 import S3Store


class MinioServer(Minio):
    def start(self):
        if not shutil.which("minio"):
            pytest.skip("there is no `minio` on the PATH")
        return super().start()

    def wait_for_users(self):
        """It listens before it has loaded them."""
        key = StaticProvider(KEY, SECRET)
        admin = MinioAdmin(endpoint=self.url.partition("://")[2], credentials=key, secure=False)
        retry(admin.policy_list, MaxRetryError, 300)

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
