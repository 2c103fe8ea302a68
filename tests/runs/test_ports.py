"""A port that is reserved for a server stays its own while that server starts."""

import socket

import pytest
import torch.distributed as dist

from refine_core.config.ranks import reserve_port


@pytest.mark.parametrize("reuses", [0, 1])
def test_no_socket_that_asks_for_any_port_gets_a_reserved_one(reuses):
    """Linux draws from about 7,000 ports, so ten that were let go would come up 28 times."""
    reserved, drawn = {reserve_port() for _ in range(10)}, set()
    for _ in range(20_000):
        with socket.socket() as other:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses)
            other.bind(("127.0.0.1", 0))
            drawn.add(other.getsockname()[1])
    assert len(reserved) == 10
    assert reserved.isdisjoint(drawn)


def test_it_refuses_clients_until_its_server_listens_and_again_after_that():
    port = reserve_port()
    for _ in range(2):  # As when a stage restarts.
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        lead = dist.TCPStore("127.0.0.1", port, is_master=True)
        lead.set("key", "value")
        assert dist.TCPStore("127.0.0.1", port).get("key") == b"value"
        del lead
