"""`method: sft`: fine-tune on conversations, then audit."""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import by_id
from refine_core.config.tools import ToolUse
from refine_core.config.training import Sft
from refine_core.context import Context
from refine_core.data.records import Conversation
from refine_core.methods.base import Method
from refine_core.models.labels import IGNORED
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage
from refine_core.stages.builders import sft_stage
from refine_core.stages.calibration import Unseen, held_out_by
from refine_core.stages.data import JobData

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

_LOSS = MetricSpec("`method: sft`: mean loss per token of the reference replies", -1, "amount")


class ToolSft(ToolUse, Sft):
    """The settings of SFT, with the tools that its prompts show and its audit runs."""


class SftJob(AuditedJob):
    sft: ToolSft = ToolSft()

    metrics: ClassVar = section("Training objective", {"loss": _LOSS}, "Changes")


def _stages(job: SftJob) -> list[Stage[Any]]:
    data = JobData.conversations(job)
    unseen = Unseen(lambda context: held_out_by(context, "sft", data.splits.train))
    return [
        sft_stage("sft", job.sft, data.train),
        audit_stage(job, data, ["sft"], measure=partial(_reference_loss, data), unseen=unseen),
    ]


def _reference_loss(
    data: JobData[Conversation],
    context: Context[SftJob],
    generator: "TokenGenerator",
    audited: ModelAudit,
) -> None:
    """Each problem's first sample carries its loss."""
    from refine_core.models.logprobs import label_logprobs

    audited.found.explain(["loss"], "no reference reply starts within sft.max_length")
    owners, rows, limit = [], [], context.job.sft.max_length
    tools = Toolbox(context.job.sft).schemas
    for conversation in data.splits.eval:
        shown = conversation.tools or tools
        for ids, labels in generator.chat.labelled(conversation.messages, shown):
            if any(label != IGNORED for label in labels[:limit]):
                owners.append(str(conversation.id))
                rows.append((ids[:limit], labels[:limit]))
    if not rows:
        return
    logprobs = label_logprobs(
        generator.model, rows, title="reference replies scored", journal=generator.journal
    )
    tokens: dict[str, list[float]] = {}
    for owner, own in zip(owners, logprobs, strict=True):
        tokens.setdefault(owner, []).extend(own)
    for owner, [first, *_] in by_id(audited.rows).items():
        first.note(loss=-fmean(tokens[owner]) if owner in tokens else None)


SFT = Method(SftJob, _stages, Path(__file__).with_name("sft.yaml"))
