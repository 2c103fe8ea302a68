"""Running one stage on every node, so that all end it in the same way."""

from refine_core.context import Summary
from refine_core.errors import StoppedError
from refine_core.runs.launch.failures import Failure, Weight
from refine_core.runs.launch.nodes import Nodes
from refine_core.runs.launch.workers import Order, started
from refine_core.signals import Grace
from refine_core.telemetry.exporter import Exporter

_TICK_SECONDS = 0.02


def launch(
    order: Order, nodes: Nodes, lock: int | None, grace: Grace, exporter: Exporter
) -> tuple[Summary | None, Failure | None]:
    """Run this node's workers; on node 0, also hear from the other nodes.

    A stop is passed on, and all get time to save. After any other failure the rest are killed,
    since they would wait for ever. Node 0's `end` is raised as it comes.
    With the first rank's summary the stage is done, whatever befell the others afterwards.
    """
    unheard, reported = nodes.followers, list[Failure]()
    stopping = aborting = told_to_abort = False
    with started(order, nodes.place, lock, exporter) as workers:
        while True:
            workers.poll()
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
