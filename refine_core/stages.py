"""What a stage is, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from refine_core.config import Job
from refine_core.ranks import Ranks
from refine_core.storage.journal import JOURNALS, Journal
from refine_core.storage.workspace import Workspace

J = TypeVar("J", bound=Job)
Summary = dict[str, Any]


@dataclass(frozen=True)
class Context(Generic[J]):
    job: J
    workspace: Workspace
    stage: str
    ranks: Ranks = Ranks()  # noqa: RUF009

    @property
    def folder(self) -> Path:
        """Where the first rank writes the stage's results. The runner stores them at its end."""
        return self.workspace.folder / self.stage

    def result_of(self, stage: str, name: str) -> Path:
        """A file or folder that an earlier stage wrote, brought to this machine."""
        return self.workspace.pull(f"{stage}/{name}")

    def model_of(self, stage: str) -> str:
        """The model that a stage exported; for `base`, the job's own."""
        return self.job.model if stage == "base" else str(self.result_of(stage, "model"))

    def journal(self, name: str) -> Journal:
        """Keeps the results of one model, which `name` stands for, until the stage is done."""
        return Journal(self.workspace.store, f"{self.stage}/{JOURNALS}/{name}", self.ranks)


@dataclass(frozen=True)
class Stage(Generic[J]):
    """One step of a method, run in a process of its own on every rank, if it is `distributed`.

    `run` returns a summary, of which run.json gets the first rank's.
    It imports torch itself if it needs it.
    `reads` names the job keys and inputs that its result depends on, beyond those of the stages
    before it, the seed and, if it `uses_model`, the job's model, template and precision.
    """

    name: str
    run: Callable[[Context[J]], Summary]
    reads: tuple[str, ...]
    uses_model: bool = True
    distributed: bool = True
