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


def reserve_port() -> int:
    """Return a port for a server that is yet to start. It stays bound until this process ends.

    The kernel then gives it to nobody who asks for any port, however long the start takes. The
    server can still listen on it if it sets SO_REUSEADDR, as those of torch, vLLM and Go do.
    """
    both = socket.has_dualstack_ipv6()
    holder = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port
