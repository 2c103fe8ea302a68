"""What a stage's function gets: the job, the run's storage, and its rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from refine_core.config.job import Job
from refine_core.config.ranks import Ranks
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
    stages: Sequence[Any] = ()
    """Each `Stage` of the job."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the run calls each stage, where a pipeline has renamed it. `stage` is such a name."""
    trained_before: Callable[[], Sequence[Any]] = tuple
    """In a pipeline, the rows from which earlier stages made the job's model."""

    @property
    def folder(self) -> Path:
        """Where the first rank writes the stage's results. The runner stores them at its end."""
        return self.workspace.folder / self.stage

    def folder_of(self, stage: str) -> str:
        """The key of a stage's folder in the store."""
        return self.names.get(stage, stage)

    def result_of(self, stage: str, name: str) -> Path:
        """A file or folder that an earlier stage wrote, brought to this machine."""
        return self.workspace.pull(f"{self.folder_of(stage)}/{name}")

    def model_of(self, stage: str) -> str:
        """The model that a stage exported; for `base`, the job's own."""
        return self.job.given_models().get(stage) or str(self.result_of(stage, "model"))

    def journal(self, name: str) -> Journal:
        """Keeps the results of one model, which `name` stands for, until the stage is done."""
        return Journal(self.workspace.store, f"{self.stage}/{JOURNALS}/{name}", self.ranks)
