"""Only a node that knows the job's token joins it. All sockets here are the test's own."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from refine_core import TransientError
from refine_core.config.ranks import reserve_port
from refine_core.runs.launch import handshake
from refine_core.runs.launch.nodes import JOIN_TOKEN, Nodes
from refine_core.runs.launch.placement import Placement

TOKEN = b"the-token-of-this-job"


class Lead:
    """Node 0 of three, in a thread."""

    def __init__(self, stack):
        self._stack = stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        arrivals = handshake.admit(self.listener, TOKEN, {1, 2}, time.monotonic() + 60)
        self._arrivals = stack.enter_context(ThreadPoolExecutor(1)).submit(list, arrivals)

    def call(self):
        connection = socket.create_connection(self.listener.getsockname(), timeout=60)
        return self._stack.enter_context(connection)

    def finish(self, *nodes):
        """Let these join, and return who was admitted or refused."""
        for node in nodes:
            handshake.join(self.call(), TOKEN, node)
        arrivals = self._arrivals.result()
        for each in arrivals:
            if isinstance(each, handshake.Admitted):
                each.connection.close()
        return [getattr(each, "node", each) for each in arrivals]


class Recorded:
    def __init__(self, connection):
        self._connection, self.sent, self.received = connection, b"", b""

    def sendall(self, data):
        self.sent += data
        self._connection.sendall(data)

    def recv(self, size):
        self.received += (data := self._connection.recv(size))
        return data


@pytest.fixture
def lead():
    with ExitStack() as stack:
        yield Lead(stack)


@pytest.mark.parametrize("token", [b"", b"another"])
def test_a_wrong_token_takes_no_nodes_place(lead, token):
    with pytest.raises(handshake.WrongTokenError):
        handshake.join(lead.call(), token, 1)
    assert lead.finish(1, 2) == ["127.0.0.1", 1, 2]


@pytest.mark.parametrize("node", [0, 1, 3])
def test_a_number_that_is_taken_or_unknown_is_not_admitted(lead, node):
    handshake.join(lead.call(), TOKEN, 1)
    with pytest.raises(ConnectionError, match="not waiting for this node"):
        handshake.join(lead.call(), TOKEN, node)
    assert lead.finish(2) == [1, 2]


def test_silent_callers_hold_nobody_up_and_are_not_all_kept(lead):
    silent = [lead.call() for _ in range(200)]
    silent[-1].sendall(b"refine")
    assert len(silent[0].makefile("rb").read()) < 100  # It ends, while node 0 still waits.
    assert lead.finish(2, 1) == [2, 1]


def test_a_caller_that_sends_without_end_is_cut_off(lead):
    with pytest.raises(ConnectionError):
        lead.call().sendall(bytes(2**25))
    assert lead.finish(1, 2) == [1, 2]


def test_the_token_is_not_sent_and_what_is_sent_works_only_once(lead):
    handshake.join(first := Recorded(lead.call()), TOKEN, 1)
    assert TOKEN not in first.sent + first.received
    (again := lead.call()).sendall(first.sent)
    again.makefile("rb").read()
    assert lead.finish(2) == [1, "127.0.0.1", 2]
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(handshake.WrongTokenError):
        theirs.sendall(first.received)
        handshake.join(ours, TOKEN, 1)


def test_both_nodes_name_the_variable_when_their_tokens_differ(monkeypatch, caplog):
    port = reserve_port()
    monkeypatch.setenv(JOIN_TOKEN, TOKEN.decode())
    program = (
        "from refine_core.runs.launch.nodes import Nodes, Placement\n"
        f"with Nodes(Placement(1, 0, 2, port={port})).joined(): pass"
    )
    own = os.environ | {JOIN_TOKEN: f"{TOKEN.decode()}\n"}  # As from a file.
    command, second = [sys.executable, "-c", program], Placement(1, 1, 2, port=port)
    with subprocess.Popen(command, env=own, stderr=subprocess.PIPE, text=True) as first:
        try:
            with monkeypatch.context() as patch:
                patch.delenv(JOIN_TOKEN)
                with (
                    pytest.raises(TransientError, match=f"do not have the same {JOIN_TOKEN}"),
                    Nodes(second).joined(),
                ):
                    pass
            with (nodes := Nodes(second)).joined():
                assert nodes.receive(60) == {"kind": "end", "failure": None, "node": 0}
            said = first.communicate()[1]
        finally:
            first.kill()
    assert f"127.0.0.1 was refused, as its {JOIN_TOKEN} differs" in said
    assert TOKEN.decode() not in said + caplog.text


def test_a_runs_children_do_not_inherit_the_token(monkeypatch):
    monkeypatch.setenv(JOIN_TOKEN, TOKEN.decode())
    with Nodes(Placement()).joined():
        assert TOKEN not in subprocess.check_output(["env"])
    assert TOKEN in subprocess.check_output(["env"])
