"""Replies that are not S3's own, as a proxy's. minio keeps their status in a private member."""

import pytest

from refine_core import InputError, TransientError
from refine_core.storage.s3 import S3Store
from tests.scripted_server import fault


@pytest.fixture
def store(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removesuffix("/v1"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.setenv(name, "test")
    return S3Store("s3://bucket")


def test_an_outage_is_named_once_and_so_is_its_end(store, server, capsys):
    server.get_faults = [fault(502)] * 4
    assert store.read("a")
    url = store.connection.url
    assert capsys.readouterr().err.splitlines() == [
        f"Warning: {url} does not answer. Trying for 10 s.",
        f"{url} answers again.",
    ]


def test_a_run_that_is_ending_does_not_wait(store, server):
    server.get_faults = [fault(502)] * 3
    store.connection.stop_retrying()
    with pytest.raises(TransientError, match="gave no answer for 0 s on s3://bucket/a"):
        store.read("a")


def test_another_kind_of_server_is_not_asked_again(store, server):
    server.get_faults = [fault(404)]
    with pytest.raises(InputError, match=r"did not answer as an S3 server \(HTTP 404\)"):
        store.read("a")


def test_missing_credentials_name_the_file_and_the_profile(server, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.removesuffix("/v1"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    with pytest.raises(InputError, match=rf"no S3 credentials.*\[team\] in {tmp_path}/keys"):
        S3Store("s3://bucket")
