"""How node 0 and another node prove to each other that they know the job's token.

    node 0:     the greeting, a challenge
    the other:  the greeting, a challenge, its number, an HMAC of all that was sent
    node 0:     an HMAC of the same under another label, or a refusal

Each part has a fixed size, so nothing of a stranger's is parsed. What follows is not encrypted.
"""

import hmac
import secrets
import selectors
import socket
import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

_GREETING = b"refine join 1\n"
_SIZE = 32
"""Of a challenge, and of a proof."""
_NUMBER_SIZE = 4
_ANSWER_SIZE = len(_GREETING) + _SIZE + _NUMBER_SIZE + _SIZE
_REFUSAL = bytes(_SIZE)
_MOST_STRANGERS = 128


class WrongTokenError(Exception):
    """The two ends do not have the same token."""


@dataclass(frozen=True)
class Admitted:
    node: int
    connection: socket.socket


@dataclass
class _Caller:
    address: str
    challenge: bytes
    answer: bytes = b""


def join(connection: socket.socket, token: bytes, node: int) -> None:
    """Raises an `OSError` if no node 0 waits there: an earlier one may be ending, say."""
    challenge = _receive(connection, len(_GREETING) + _SIZE)
    if not challenge.startswith(_GREETING):
        raise ConnectionError("another kind of server answers there")
    claim = _challenge() + node.to_bytes(_NUMBER_SIZE)
    connection.sendall(claim + _proof(token, b"join", challenge + claim))
    expected = _proof(token, b"welcome", challenge + claim)
    if not hmac.compare_digest(_receive(connection, _SIZE), expected):
        raise WrongTokenError


def admit(
    listener: socket.socket, token: bytes, nodes: Iterable[int], deadline: float
) -> Generator[Admitted | str, None, None]:
    """Yield each node as it joins, and the address of each with a wrong token, until the deadline.

    All callers are heard at once. If there are too many, the one that came first is dropped.
    """
    missing, callers = set(nodes), dict[socket.socket, _Caller]()
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:

        def release(connection: socket.socket) -> socket.socket:
            selector.unregister(connection)
            del callers[connection]
            return connection

        selector.register(listener, selectors.EVENT_READ)
        try:
            while missing and (left := deadline - time.monotonic()) > 0:
                # A longer wait than a few weeks would overflow.
                ready = {key.fileobj for key, _ in selector.select(min(left, 3600))}
                for connection, caller in [*callers.items()]:
                    if connection not in ready or _hears_more(connection, caller):
                        continue
                    arrival = _judge(release(connection), caller, token, missing)
                    if isinstance(arrival, Admitted):
                        missing.remove(arrival.node)
                    else:
                        connection.close()
                    if arrival:
                        yield arrival
                with suppress(OSError):  # Nobody calls, or the caller has already left.
                    connection, (address, *_) = listener.accept()
                    callers[connection] = _Caller(address.removeprefix("::ffff:"), _challenge())
                    selector.register(connection, selectors.EVENT_READ)
                    connection.setblocking(False)
                    connection.sendall(callers[connection].challenge)
                if len(callers) > len(missing) + _MOST_STRANGERS:
                    release(next(iter(callers))).close()
        finally:
            for connection in callers:
                connection.close()


def _hears_more(connection: socket.socket, caller: _Caller) -> bool:
    """Read what has come, and say whether the rest is worth waiting for."""
    with suppress(OSError):
        caller.answer += (part := connection.recv(_ANSWER_SIZE - len(caller.answer)))
        return bool(part) and len(caller.answer) < _ANSWER_SIZE
    return False


def _judge(
    connection: socket.socket, caller: _Caller, token: bytes, missing: set[int]
) -> Admitted | str | None:
    """None for a port check, or a second node of one number."""
    if len(caller.answer) < _ANSWER_SIZE or not caller.answer.startswith(_GREETING):
        return None
    sent, proof = caller.challenge + caller.answer[:-_SIZE], caller.answer[-_SIZE:]
    with suppress(OSError):
        if not hmac.compare_digest(proof, _proof(token, b"join", sent)):
            connection.sendall(_REFUSAL)
            return caller.address
        if (node := int.from_bytes(sent[-_NUMBER_SIZE:])) in missing:
            connection.sendall(_proof(token, b"welcome", sent))
            connection.setblocking(True)
            return Admitted(node, connection)
    return None


def _challenge() -> bytes:
    return _GREETING + secrets.token_bytes(_SIZE)


def _proof(token: bytes, label: bytes, sent: bytes) -> bytes:
    return hmac.digest(token, label + sent, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (part := connection.recv(size - len(received))):
            raise ConnectionError("it is not waiting for this node")
        received += part
    return received
