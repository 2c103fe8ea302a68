"""A process's place among those that run one stage."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    per_node: int = 1

    @property
    def leads(self) -> bool:
        """The first rank writes the stage's logs and results."""
        return self.rank == 0

    @property
    def local(self) -> int:
        return self.rank % self.per_node

    @property
    def on_this_node(self) -> range:
        return range(self.rank - self.local, self.rank - self.local + self.per_node)

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
