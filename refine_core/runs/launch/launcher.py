"""Running one stage on every node, so that all end it in the same way."""

import time

from refine_core.context import Summary
from refine_core.errors import StoppedError
from refine_core.runs.launch import stacks
from refine_core.runs.launch.failures import Failure, Weight
from refine_core.runs.launch.nodes import Message, Nodes
from refine_core.runs.launch.watchdog import Watchdog
from refine_core.runs.launch.workers import Order, started
from refine_core.signals import Grace
from refine_core.telemetry.exporter import Exporter

_TICK_SECONDS = 0.02
_STACKS_SECONDS = 20


class _StallWatch:
    """The other nodes send their signs of life to node 0, which decides for all.

    No rank is killed before all stacks are taken, since its end would move the others on.
    """

    def __init__(self, nodes: Nodes, watchdog: Watchdog) -> None:
        self._nodes, self._watchdog, self._signs = nodes, watchdog, watchdog.signs
        self._unheard: set[int] = set()
        self._deadline: float | None = None

    def take(self, message: Message) -> None:
        if message["kind"] == "alive":
            self._watchdog.hear()
        elif message["kind"] == "dump":
            self._nodes.send("places", places=stacks.log_children())
        elif message["kind"] == "places":
            self._unheard.discard(message["node"])
            self._watchdog.note(stacks.Place(*place) for place in message["places"])

    def poll(self, working: set[int]) -> Failure | None:
        """`working` are the other nodes that have not ended their part of the stage."""
        if self._nodes.place.node:
            if self._signs != (signs := self._watchdog.signs):
                self._signs = signs
                self._nodes.send("alive")
            return None
        if not self._watchdog.has_expired:
            return None
        if self._deadline is None:
            self._nodes.send("dump")
            self._watchdog.note(stacks.log_children())
            self._unheard, self._deadline = set(working), time.monotonic() + _STACKS_SECONDS
        if self._unheard & working and time.monotonic() < self._deadline:
            return None
        silent = sorted(self._unheard & working)
        self._watchdog.note(
            stacks.Place(stacks.Blame.SILENT, f"node {node} does not answer") for node in silent
        )
        return Failure.of(self._watchdog.error())


def launch(
    order: Order,
    nodes: Nodes,
    lock: int | None,
    grace: Grace,
    exporter: Exporter,
    watchdog: Watchdog,
) -> tuple[Summary | None, Failure | None]:
    """Run this node's workers; on node 0, also hear from the other nodes.

    A stop is passed on, and all get time to save. After any other failure the rest are killed,
    since they would wait for ever. Node 0's `end` is raised as it comes.
    With the first rank's summary the stage is done, whatever befell the others afterwards.
    """
    unheard, reported = nodes.followers, list[Failure]()
    stopping = aborting = told_to_abort = False
    watch = _StallWatch(nodes, watchdog)
    watched = watchdog.launching(decides=not nodes.place.node)
    with watched, started(order, nodes.place, lock, exporter) as workers:
        while True:
            workers.poll()
            if not aborting and (stall := watch.poll(unheard)):
                reported.append(stall)
            failures = workers.failures + reported
            if not stopping and (grace.requested or any(f.weight == Weight.STOP for f in failures)):
                stopping = True
                grace.request()
                workers.terminate()
                nodes.send("stop")
            if not aborting and (told_to_abort or any(f.weight != Weight.STOP for f in failures)):
                aborting = True
                workers.kill()
                nodes.send("abort")
            if not workers.running and not unheard:
                break
            if not (message := nodes.receive(_TICK_SECONDS)):
                continue
            watch.take(message)
            told_to_abort |= message["kind"] == "abort"
            if message["kind"] == "stop":
                grace.request()
            elif message["kind"] in ("outcome", "end"):
                if message["node"] == 0:
                    raise Failure(**message["failure"]).error()
                # A node that ends without an outcome has taken its ranks with it.
                told_to_abort |= message["kind"] == "end" and message["node"] in unheard
                unheard.discard(message["node"])
                reported += [Failure(**message["failure"])] if message["failure"] else []
    failures = workers.failures + reported
    if aborting:
        failures.append(Failure("Another node has failed. See its log.", 175, Weight.ECHO))
    if not failures:
        return workers.summary, None
    # Whatever broke while the run was being stopped is no reason to give it up.
    failures += [Failure.of(StoppedError())] if stopping else []
    return workers.summary, max(failures, key=lambda failure: failure.weight)
