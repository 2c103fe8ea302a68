"""What a stage is, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from refine_core.config import Job

J = TypeVar("J", bound=Job)
Summary = dict[str, Any]


@dataclass(frozen=True)
class Context(Generic[J]):
    job: J
    run_folder: Path
    stage: str

    @property
    def folder(self) -> Path:
        """Where this stage writes. After a stop, it holds what the last try left."""
        return self.run_folder / self.stage

    def model_of(self, stage: str) -> str:
        """The model that a stage exported; for `base`, the job's own."""
        return self.job.model if stage == "base" else str(self.run_folder / stage / "model")


@dataclass(frozen=True)
class Stage(Generic[J]):
    """One step of a method, run in a process of its own.

    `run` returns a summary for run.json. It imports torch itself if it needs it.
    `reads` names the job keys and inputs that its result depends on, beyond those of the stages
    before it, the seed and, if it `uses_model`, the job's model, template and precision.
    """

    name: str
    run: Callable[[Context[J]], Summary]
    reads: tuple[str, ...]
    uses_model: bool = True
