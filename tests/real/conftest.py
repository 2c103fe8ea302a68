import os
from pathlib import Path

import pytest

from tests.real.minio import MinioServer


@pytest.fixture
def data():
    folder = Path(os.environ.get("REFINE_DATA_DIR", "unset"))
    if not folder.is_dir():
        pytest.skip("REFINE_DATA_DIR does not name a folder of data sets")
    return folder


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with MinioServer(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    monkeypatch.setenv("REFINE_LEASE_SECONDS", "1.5")
    return minio.bucket(monkeypatch)
