"""`--redo`: when it replaces work that the same settings made, and when it only resumes."""

from dataclasses import dataclass
from typing import Self

from refine_core.config.job import Job
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace
from refine_core.training.backends.zero_config import Zero
from refine_core.training.checkpoints.store import CheckpointStore


def stage_of(request: str | None) -> str | None:
    """The stage in `STAGE` or `STAGE:LABEL`."""
    return request and request.partition(":")[0]


@dataclass(frozen=True)
class Redo:
    """A script or a restarted pod repeats its command, so each request takes effect only once."""

    request: str
    deepspeed: str | None
    """The job's layout, which decides which checkpoints it could resume."""

    @classmethod
    def of(cls, request: str | None, job: Job) -> Self | None:
        if request is None:
            return None
        return cls(request, Zero.load(job.deepspeed).layout if job.deepspeed else None)

    @property
    def stage(self) -> str | None:
        return stage_of(self.request)

    def starts_over(self, workspace: Workspace, run: RunRecord, unchanged: list[str]) -> bool:
        """Whether to replace the stages that it covers and that the job's own settings made.

        Only a label gives up a training that could go on from a checkpoint.
        """
        if self.request in run.redone:
            return False
        checkpoints = (
            manifest
            for name in unchanged
            if run.stages[name].state != "done"
            for manifest in CheckpointStore(workspace, name).manifests(run.stages[name].token)
        )
        has_label = self.request != self.stage
        return has_label or all(each.deepspeed != self.deepspeed for each in checkpoints)
