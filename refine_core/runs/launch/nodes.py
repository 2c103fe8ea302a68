"""The runners' connections: from node 0 to each other node, as lines of JSON.

They are independent of the store, so that a lost machine is told from a store that is away.
"""

import json
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from refine_core.config.environment import JOIN, SILENCE, seconds
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.retries import retry
from refine_core.runs.launch import handshake
from refine_core.runs.launch.failures import Failure, Weight
from refine_core.runs.launch.placement import Placement
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

Message = dict[str, Any]
"""Its `kind` is `ready`, `stage`, `stop`, `abort`, `outcome` or `end`. It arrives with `node`."""

JOIN_TOKEN = "REFINE_JOIN_TOKEN"
"""The secret that a job's nodes share. Without one, any node that has none may join."""

_LONGEST_LINE = 2**24
_PINGS_IN_A_SILENCE = 10


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # The reader reports a broken connection.
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def read(self) -> Message | None:
        with suppress(OSError, ValueError):
            message = json.loads(self._lines.readline(_LONGEST_LINE))
            if isinstance(message, dict) and "kind" in message:
                return message
        return None

    def start_heartbeat(self, node: int, inbox: queue.Queue[Message]) -> None:
        tick, ended = seconds(SILENCE) / _PINGS_IN_A_SILENCE, threading.Event()
        heard = threading.Event()
        self._socket.settimeout(None)

        def listen() -> None:
            while (message := self.read()) and message["kind"] != "end":
                heard.set()
                if message["kind"] != "ping":
                    inbox.put(message | {"node": node})
            lost = Failure(f"Node {node} is gone. Run again on all nodes.", 175, Weight.LOST)
            inbox.put((message or {"kind": "end", "failure": vars(lost)}) | {"node": node})
            ended.set()

        def ping() -> None:
            while not ended.wait(tick):
                self.send({"kind": "ping"})

        def count_silence() -> None:
            """In ticks, so that the time for which this node was suspended does not count."""
            silent = 0
            while silent < _PINGS_IN_A_SILENCE and not ended.wait(tick):
                silent = 0 if heard.is_set() else silent + 1
                heard.clear()
            if not ended.is_set():
                self._hang_up()

        for work in (listen, ping, count_silence):
            threading.Thread(target=work, daemon=True).start()

    def close(self) -> None:
        self._hang_up()
        self._socket.close()

    def _hang_up(self) -> None:
        """This also ends a read or a send that is under way."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Nodes:
    """Node 0 decides, and the others report to it. A lost node's last message is an `end` too."""

    def __init__(self, place: Placement) -> None:
        self.place = place
        self._links: dict[int, _Link] = {}
        # A SimpleQueue waits for ever if its time-out passes while a signal is being handled.
        self._inbox: queue.Queue[Message] = queue.Queue()

    @property
    def followers(self) -> set[int]:
        return self._links.keys() - {0}

    def send(self, kind: str, **values: Any) -> None:
        for link in self._links.values():
            link.send({"kind": kind, **values})

    def receive(self, timeout: float | None = None) -> Message | None:
        with suppress(queue.Empty):
            return self._inbox.get(timeout=timeout)
        return None

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Meet the other nodes, and at the end tell them how this one ended."""
        failure: Failure | None = Failure(
            f"Node {self.place.node} was interrupted. Run again on all nodes.", 175, Weight.LOST
        )
        # Workers, rewards and trackers have no use for it, and some log their environment.
        token = os.environ.pop(JOIN_TOKEN, "")
        try:
            if self.place.nodes > 1:
                (self._connect if self.place.node else self._accept)(os.fsencode(token.strip()))
            yield
            failure = None
        except (RefineError, OSError) as error:
            failure = Failure.of(error)
            raise
        finally:
            if token:
                os.environ[JOIN_TOKEN] = token
            self.send("end", failure=failure and vars(failure))
            for link in self._links.values():
                link.close()

    def _connect(self, token: bytes) -> None:
        place, where = self.place, f"{self.place.address}:{self.place.port}"

        def greet() -> None:
            connection = socket.create_connection((place.address, place.port), timeout=10)
            try:
                connection.settimeout(seconds(SILENCE))
                handshake.join(connection, token, place.node)
            except BaseException:
                connection.close()
                raise
            self._add(0, _Link(connection))

        logger.info(f"Node {place.node}: joining {where}, whose log shows the progress")
        try:
            retry(greet, OSError, seconds(JOIN), longest_pause=0.25)
        except handshake.WrongTokenError:
            # Whoever answered has proved nothing, and so must not end the job for good.
            raise TransientError(
                f"Node {place.node} and node 0 at {where} do not have the same {JOIN_TOKEN}. "
                "Set it alike on all nodes, and check that PET_MASTER_ADDR is this job's."
            ) from None
        except OSError as error:
            raise TransientError(
                f"Cannot reach node 0 at {where} ({error}). Check PET_MASTER_ADDR, "
                "PET_MASTER_PORT and PET_NODE_RANK, then run again."
            ) from None

    def _accept(self, token: bytes) -> None:
        place, deadline = self.place, time.monotonic() + seconds(JOIN)
        logger.info(
            f"Waiting for {place.nodes - 1} more of {place.nodes} nodes on port {place.port}"
        )
        missing, refusal = set(range(1, place.nodes)), ""
        with (
            _listener(place) as listener,
            closing(handshake.admit(listener, token, missing, deadline)) as arrivals,
        ):
            for arrival in arrivals:
                if isinstance(arrival, handshake.Admitted):
                    self._add(arrival.node, _Link(arrival.connection))
                elif not refusal:
                    refusal = f" A node at {arrival} was refused, as its {JOIN_TOKEN} differs."
                    logger.warning(refusal.strip())
        if absent := missing - self.followers:
            raise TransientError(
                f"Node {min(absent)} did not join within {duration(seconds(JOIN))}. "
                f"Start all {place.nodes} nodes, or raise {JOIN}.{refusal}"
            )

    def _add(self, node: int, link: _Link) -> None:
        self._links[node] = link
        link.start_heartbeat(node, self._inbox)


def _listener(place: Placement) -> socket.socket:
    try:
        if place.address.startswith("127.") or place.address == "localhost":
            return socket.create_server((place.address, place.port))
        # A pod's own name may not resolve yet, so listen on every address.
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", place.port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {place.port}: {error.strerror}. Pick another PET_MASTER_PORT."
        ) from None
