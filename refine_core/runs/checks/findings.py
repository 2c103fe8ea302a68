"""Where a job is to run, and what its check has found."""

from dataclasses import dataclass, field
from typing import Literal

from refine_core.errors import Faults


@dataclass(frozen=True)
class Target:
    when: Literal["now", "later", "on a cluster"]
    """The first two are on this machine."""
    ranks: int = 1
    per_node: int = 1
    gpus: int = 0
    """Of each of a cluster's nodes."""
    memory: float | None = None
    """The limit of a cluster's pod, in bytes."""
    services: tuple[str, ...] = ()
    """Those in the cluster's namespace, if they are known."""
    only: str | None = None
    redo: str | None = None

    @property
    def is_here(self) -> bool:
        return self.when != "on a cluster"


@dataclass
class Findings:
    faults: Faults = field(default_factory=Faults)
    warnings: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    """What is as it should be."""
