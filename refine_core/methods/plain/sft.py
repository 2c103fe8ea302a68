"""`method: sft`: fine-tune on conversations, then audit."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from refine_core.audit.job import AuditedJob
from refine_core.audit.run import ModelAudit
from refine_core.config.tools import ToolUse
from refine_core.config.training import Sft
from refine_core.context import Context
from refine_core.methods.base import Method
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage
from refine_core.stages.builders import sft_stage
from refine_core.stages.calibration import Unseen, held_out_by
from refine_core.stages.data import JobData
from refine_core.stages.objectives import LOSS, add_loss

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator


class ToolSft(ToolUse, Sft):
    """The settings of SFT, with the tools that its prompts show and its audit runs."""


class SftJob(AuditedJob):
    sft: ToolSft = ToolSft()

    metrics: ClassVar = LOSS


def _stages(job: SftJob) -> list[Stage[Any]]:
    data = JobData.conversations(job)
    unseen = Unseen(lambda context: held_out_by(context, "sft", data.splits.train))

    def measure(_: Context[SftJob], generator: "TokenGenerator", audited: ModelAudit) -> None:
        add_loss(data.splits.eval, job.sft, job.sft.max_length, generator, audited)

    return [
        sft_stage("sft", job.sft, data.train),
        audit_stage(job, data, ["sft"], measure=measure, unseen=unseen),
    ]


SFT = Method(SftJob, _stages, Path(__file__).with_name("sft.yaml"))
