"""One device, and DDP: every rank holds the whole model and the whole optimiser."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from torch.nn.parallel import DistributedDataParallel

from refine_core.training.backends.base import Loader, T
from refine_core.training.backends.native import Native


class Replicated(Native):
    def wrap(self, load: Loader) -> None:
        self.wrapped = self.model = load(True)
        if self.rank_group.ranks.count > 1:
            # Else DDP regroups the gradients after its first step, and a resumed run rounds them
            # differently.
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)

    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        with nullcontext() if self.wrapped is self.model else self.wrapped.no_sync():
            yield from micro_batches[:-1]
        yield micro_batches[-1]
