"""A port forward, with a script in kubectl's place."""

import socket
import sys

import pytest

from refine_core.cluster.platform import forwarded
from refine_core.errors import TransientError

LISTENS = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[-1].partition(":")[0])))
while True:
    with server.accept()[0] as connection:
        connection.send(b"hello")
"""


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (path := tmp_path / "kubectl").touch(0o755)
    return lambda source: path.write_text(f"#!{sys.executable}\n{source}")


def test_a_forward_is_given_once_it_listens(kubectl):
    kubectl(LISTENS)
    with forwarded("team", "minio", 9000) as port, socket.socket() as client:
        client.connect(("127.0.0.1", port))
        assert client.recv(5) == b"hello"


def test_a_forward_that_fails_gives_kubectls_own_words(kubectl):
    kubectl("raise SystemExit('no pod is ready')")
    with (
        pytest.raises(TransientError, match="to minio: no pod is ready"),
        forwarded("a", "minio", 1),
    ):
        pass
