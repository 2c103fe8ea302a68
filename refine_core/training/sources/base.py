"""Batches, what gives them, and the order in which rows are read."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from refine_core.config.ranks import Ranks

_TRADING_BATCHES = 16


class HasTokens(Protocol):
    @property
    def tokens(self) -> int: ...


T = TypeVar("T")
R = TypeVar("R", bound=HasTokens)


@dataclass(frozen=True)
class Update(Generic[R]):
    """The rows of one optimiser update. All ranks have all of it, and so agree on what it holds."""

    micro_batches: Sequence[Sequence[R]]
    counts: Mapping[str, int]

    @property
    def normalizers(self) -> dict[str, int]:
        return {**self.counts, "passes": len(self.micro_batches)}

    def share_of(self, ranks: Ranks) -> list[Sequence[R]]:
        """Empty micro-batches fill in, since all ranks must make the same passes."""
        own = [*ranks.share_of(self.micro_batches)]
        return own + [()] * (max(1, math.ceil(len(self.micro_batches) / ranks.count)) - len(own))


@dataclass(frozen=True)
class Batch(Generic[R]):
    updates: Sequence[Update[R]]
    metrics: Mapping[str, float | None] = field(default_factory=dict)


class BatchSource(ABC, Generic[R]):
    """Its position follows from the step, or is saved. All ranks call each method together."""

    steps: int
    stride = 1
    """It can resume only at multiples of this many steps."""
    logs_step_time = False

    @abstractmethod
    def next_batch(self, step: int) -> Batch[R]:
        """Steps count from 0."""

    def meanwhile(self, update: Callable[[], T]) -> T:
        """Make an update. A source may work on later batches until that returns."""
        return update()

    def finish(self) -> None:
        """After the last step. It may raise to keep the model from being exported."""

    def save(self, folder: Path) -> None:
        """Write into a checkpoint what does not follow from the step."""

    def load(self, folder: Path) -> None:
        pass


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def by_length(rows: Sequence[R], size: int) -> list[Sequence[R]]:
    """Micro-batches of like length, which leaves the gradient as it is and saves padding."""
    return chunks(sorted(rows, key=lambda row: row.tokens), size)


class DataOrder(Generic[T]):
    """The items in the order of `data_order`, for a reader that cannot tell how many it needs."""

    def __init__(self, items: Sequence[T], seed: int) -> None:
        self._items, self._seed = items, seed
        self._rows: list[int] = []

    def read(self, start: int, count: int) -> list[T]:
        if start + count > len(self._rows):
            self._rows = data_order(len(self._items), 2 * (start + count), self._seed)
        return [self._items[row] for row in self._rows[start : start + count]]


def data_order(rows: int, count: int, seed: int) -> list[int]:
    """Return `count` row numbers: one fresh shuffle after another.

    They are read in sequence, so a resume finds its place from the step alone, on any number of
    ranks, and every batch is full.
    """
    rng = random.Random(seed)
    epochs = (rng.sample(range(rows), rows) for _ in range(math.ceil(count / rows)))
    return [row for epoch in epochs for row in epoch][:count]


def shuffled_batches(items: Sequence[T], count: int, size: int, seed: int) -> list[Sequence[T]]:
    return chunks([items[row] for row in data_order(len(items), count * size, seed)], size)


def grouped_batches(
    groups: Sequence[Sequence[T]], count: int, size: int, seed: int
) -> list[Sequence[T]]:
    """One fresh shuffle after another, in which a group's items stay together, to share passes."""
    rng, items = random.Random(seed), list[T]()
    while len(items) < count * size:
        for group in rng.sample(groups, len(groups)):
            items += rng.sample(group, len(group))
    return chunks(items[: count * size], size)


def like_batches(
    items: Sequence[T], count: int, size: int, seed: int, length: Callable[[T], int]
) -> list[Sequence[T]]:
    """Neighbouring batches trade rows, so that each holds items of like length."""
    order, rng, batches = data_order(len(items), count * size, seed), random.Random(seed), []
    # Within a span of several epochs, a batch would be copies of one row.
    for span in chunks(order, size * max(1, min(_TRADING_BATCHES, len(items) // size))):
        own = chunks(sorted((items[row] for row in span), key=length), size)
        batches += rng.sample(own, len(own))
    return batches
