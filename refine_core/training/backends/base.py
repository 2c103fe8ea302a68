"""The backend: all that the trainer knows of devices and ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from refine_core.config.training import Training
from refine_core.distributed import RankGroup
from refine_core.models.loading import ModelSpec

T = TypeVar("T")

Loader = Callable[[bool], Any]
"""Returns a model, on this rank's device if its argument is true, and else on the CPU."""


@dataclass(frozen=True)
class Schedule:
    """In optimiser updates, of which a PPO step has several."""

    updates: int
    warmup: int


class Backend(ABC):
    """Every rank makes the same calls in the same order, except within `full_weights`."""

    model: Any
    """The transformers or PEFT model."""
    wrapped: Any
    """What a forward pass calls if `backward` is to follow."""
    layout: str | None = None
    """What a checkpoint must agree with, if anything."""
    is_sharded = False
    """Whether the fp32 weights that are trained exist only in `gather`."""

    def __init__(self, spec: ModelSpec, settings: Training, rank_group: RankGroup) -> None:
        self.spec, self.settings, self.rank_group = spec, settings, rank_group

    @abstractmethod
    def prepare(self, load: Loader, schedule: Schedule) -> None:
        """Load and wrap the model, and make its optimiser."""

    def frozen(self, load: Loader) -> Any:
        """A model that is not trained. It may be sharded, so all ranks make the same passes."""
        return load(True).requires_grad_(False)

    @abstractmethod
    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        """Yield one update's micro-batches, each for one forward pass and one `backward`.

        All ranks have equally many, at least one, but the number may change between updates.
        """

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """The update's gradient is that of the sum of these losses, over passes and ranks."""

    @abstractmethod
    def step(self) -> tuple[float, float]:
        """Clip and update. Return the gradient's norm before clipping, and the learning rate used.

        The norm is NaN or infinite if the gradient was.
        """

    def full_weights(self) -> AbstractContextManager[None]:
        """Within it, each rank may run `model` without gradients as often as it likes. It nests."""
        return nullcontext()

    def gather(self, weight: Tensor) -> Tensor:
        """One of `model`'s parameters, whole and detached, and in fp32 if it is trained."""
        return weight.detach()

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write this rank's part of the trained weights, the optimiser and the schedule."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Read what `save` wrote, on any number of ranks."""
