"""This machine's processes for one stage: starting them, and learning how they ended."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from refine_core.config.environment import STORE_PATIENCE, seconds
from refine_core.config.ranks import Ranks
from refine_core.context import Summary
from refine_core.errors import StoppedError
from refine_core.runs.launch.child import Child, pipe_to, spawned
from refine_core.runs.launch.diagnosis import reconsider
from refine_core.runs.launch.failures import Failure, Weight
from refine_core.runs.launch.placement import Placement
from refine_core.telemetry.exporter import Exporter

ALLOCATOR: dict[str, str] = {
    # glibc would hand each large tensor back to the kernel, and fault it in again on every step.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # Huge pages, and no cache of small blocks: those keep freed tensors from merging.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0",
    # An update in a thread of its own could not use the memory that sampling has freed.
    "MALLOC_ARENA_MAX": "1",
}
_DEFAULTS = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false", **ALLOCATOR}
# An operator sets these for a launcher, and the libraries would take them for the worker's own.
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_WORKER = "refine_core.runs.launch.worker"


@dataclass(frozen=True)
class Order:
    """What node 0 tells every worker of a stage."""

    stage: str
    job: dict[str, Any]
    output: str
    token: str
    claim: str | None
    port: int
    """Where the first rank waits for the others, or 0 if it works alone."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The recorded hashes of what this stage and those before it read."""


class Workers:
    def __init__(self, stage: str, several: bool) -> None:
        self._stage, self._several = stage, several
        self._oom_kills = _oom_kills()
        self.running: dict[int, Child] = {}
        """By rank."""
        self.failures: list[Failure] = []
        self.summary: Summary | None = None

    def poll(self) -> None:
        for rank, worker in [*self.running.items()]:
            if (status := worker.process.poll()) is not None:
                self._collect(rank, self._unexplained(rank, status))

    def terminate(self) -> None:
        for worker in self.running.values():
            worker.process.terminate()

    def kill(self) -> None:
        self.poll()
        for worker in self.running.values():
            worker.process.kill()
        for rank, worker in [*self.running.items()]:
            worker.process.wait()
            self._collect(rank, None)

    def _collect(self, rank: int, otherwise: Failure | None) -> None:
        outcome = (worker := self.running.pop(rank)).reply()
        if "summary" in outcome:
            self.summary = outcome["summary"] if rank == 0 else self.summary
        elif failure := Failure(**outcome["failure"]) if "failure" in outcome else otherwise:
            self.failures.append(reconsider(failure, worker.output.drain(), self._stage))

    def _unexplained(self, rank: int, status: int) -> Failure:
        who = f"The stage {self._stage}" + f" (rank {rank})" * self._several
        if status == -signal.SIGTERM:
            return Failure.of(StoppedError())
        if status == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            fix = "Lower its per_device_train_batch_size or its batch_size, then run again."
            return Failure(f"{who} ran out of memory, and was killed. {fix}", 1, Weight.EXPLAINED)
        if status == -signal.SIGKILL:
            return Failure(f"{who} was killed. Run again to resume.", 175, Weight.LOST)
        if status == -signal.SIGABRT and self._several:  # NCCL's way to give up.
            return Failure(f"{who} aborted. Run again to resume.", 175, Weight.ECHO)
        return Failure(f"{who} crashed with status {status}. Its output is above.", 1, Weight.CRASH)


@contextmanager
def started(
    order: Order, place: Placement, lock: int | None, exporter: Exporter
) -> Iterator[Workers]:
    """None outlives the block. They share the run's lock, which so lasts as long as they do."""
    workers = Workers(order.stage, several=bool(order.port))
    with ExitStack() as stack:
        stack.callback(exporter.end, order.stage)
        for ranks in _ranks_here(order, place):
            read = partial(exporter.read_from, order.stage)
            metrics = stack.enter_context(pipe_to(read)) if exporter.is_on else None
            request = {"order": asdict(order), "ranks": asdict(ranks), "metrics": metrics}
            env, shared = _environment(ranks, place, order.port), {lock, metrics}
            child = spawned(
                f"rank {ranks.rank}", _WORKER, request, env, shared, quiet=not ranks.leads
            )
            workers.running[ranks.rank] = stack.enter_context(child)
        stack.callback(workers.kill)  # All at once, or the last would report the first one's end.
        yield workers


def _ranks_here(order: Order, place: Placement) -> list[Ranks]:
    if not order.port:
        return [] if place.node else [Ranks()]
    first = place.node * place.per_node
    return [Ranks(first + i, place.ranks, place.per_node) for i in range(place.per_node)]


def _environment(ranks: Ranks, place: Placement, port: int) -> dict[str, str]:
    # With this set, a worker waits for the store as long as if it had already answered.
    values = _DEFAULTS | {STORE_PATIENCE: str(seconds(STORE_PATIENCE))}
    own = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS}
    if ranks.count == 1:
        return values | own
    values["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks.per_node))
    values["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    if place.address.startswith("127."):  # The machine's own name may not resolve.
        values["GLOO_SOCKET_IFNAME"] = "lo"
    numbers = (ranks.rank, ranks.local, ranks.count, ranks.per_node, place.address, port)
    return values | own | dict(zip(_LAUNCHERS, map(str, numbers), strict=True))


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory, in any container."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
