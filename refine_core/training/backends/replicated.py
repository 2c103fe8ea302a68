"""One device, and DDP: every rank holds the whole model and the whole optimiser."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from refine_core.training.backends.base import Backend, Loader, Schedule, T
from refine_core.training.backends.optimizer import adamw, scheduler_for


class Replicated(Backend):
    def prepare(self, load: Loader, schedule: Schedule) -> None:
        self.wrapped = self.model = load(True)
        if self.rank_group.ranks.count > 1:
            # Else DDP regroups the gradients after its first step, and a resumed run rounds them
            # differently.
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.optimizer = adamw(self.model, self.settings)
        self.scheduler = scheduler_for(self.optimizer, self.settings, schedule)

    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        with nullcontext() if self.wrapped is self.model else self.wrapped.no_sync():
            yield from micro_batches[:-1]
        yield micro_batches[-1]

    def backward(self, loss: Tensor) -> None:
        (loss * self.rank_group.ranks.count).backward()  # DDP averages the ranks' gradients.

    def step(self) -> tuple[float, float]:
        limit, rate = self.settings.max_grad_norm or math.inf, self.scheduler.get_last_lr()[0]
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return float(norm), float(rate)

    def save(self, folder: Path) -> None:
        if self.rank_group.ranks.leads:
            weights = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
            state = [weights, self.optimizer.state_dict(), self.scheduler.state_dict()]
            torch.save(state, folder / "state.pt")

    def load(self, folder: Path) -> None:
        weights, optimizer, scheduler = torch.load(folder / "state.pt")
        self.model.load_state_dict(weights, strict=False)
        self.optimizer.load_state_dict(optimizer)
        self.scheduler.load_state_dict(scheduler)
