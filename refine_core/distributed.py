"""The ranks that train together: their process groups, and how they agree to stop."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d

from refine_core.config.ranks import Ranks
from refine_core.errors import RefineError
from refine_core.models.loading import device

T = TypeVar("T")
U = TypeVar("U")

# The runner's watchdog ends every wait, and torch's clock must never run out first: it cannot tell
# a rank that hangs from one that downloads for hours, and it runs on while a job is suspended.
_LEFT_TO_WATCHDOG = timedelta(days=20)


class Interrupted(BaseException):
    """All ranks have left their work at the same point, since one was asked to stop."""


class RankGroup:
    """Uneven work, such as sampling or a download, ends in a `gather`, which waits on the CPU.

    The collectives of training itself then find every rank ready.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._asked_to_stop = False
        self.may_stop = True
        """False while a stop could save nothing, and so has to wait."""
        self._group: Any = None
        if ranks.count > 1:
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.TCPStore(address, port, ranks.count, ranks.leads, _LEFT_TO_WATCHDOG)
            start_process_group(self._store, ranks)
            self._group = dist.new_group(backend="gloo", timeout=_LEFT_TO_WATCHDOG)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.ranks.count
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def from_lead(self, work: Callable[[], T]) -> T:
        """Return, or raise, on every rank what the first one gets from `work`."""
        result: Any = None
        try:
            result = work() if self.ranks.leads else None
        except RefineError as error:
            result = error
        if isinstance(result := self.gather(result)[0], RefineError):
            raise result
        shared: T = result
        return shared

    def together(self, work: Callable[[], T]) -> list[T]:
        """Gather the results of work that may be `Interrupted`. All ranks return, or all raise."""
        try:
            done = [work()]
        except Interrupted:
            done = []
        results = self.gather(done)
        if not all(results):
            raise Interrupted
        return [result for [result] in results]

    def split(self, work: Callable[[Sequence[T]], Sequence[U]], items: Sequence[T]) -> list[U]:
        """Give each rank a share of the items, and return one result for each item, in order."""
        share = self.ranks.share_of(items)
        parts = self.together(lambda: work(share) if share else [])
        return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]

    def request_stop(self) -> None:
        self._asked_to_stop = True

    def raise_if_stopping(self) -> None:
        if self._asked_to_stop and self.may_stop:
            raise Interrupted

    def close(self) -> None:
        """A rank that exits breaks the collective that a slower one is still finishing."""
        if not self._group:
            return
        for phase in ("finished", "leaving"):
            self._store.set(f"{phase}/{self.ranks.rank}", "")
            if phase == "finished" or self.ranks.leads:  # The first rank serves the store.
                self._store.wait([f"{phase}/{rank}" for rank in range(self.ranks.count)])


def start_process_group(store: Any, ranks: Ranks) -> None:
    # DeepSpeed makes groups of its own. They take torch's defaults, and not the first group's.
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(distributed_c10d, default, _LEFT_TO_WATCHDOG)
    backend = "nccl" if device().type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=ranks.rank, world_size=ranks.count, timeout=_LEFT_TO_WATCHDOG
    )
