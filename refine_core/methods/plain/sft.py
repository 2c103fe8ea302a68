"""`method: sft`: fine-tune on conversations, then audit."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from refine_core.audit.job import READS, AuditedJob
from refine_core.audit.scored import Findings, Scored, by_id
from refine_core.config.training import Sft
from refine_core.context import Context, Summary
from refine_core.data.layouts.problems import read_conversation
from refine_core.data.records import Conversation
from refine_core.data.sources import Splits, load_splits
from refine_core.methods.base import Method, ask_model, data_inputs
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator
    from refine_core.stages.dry_run import DryRun


class SftJob(AuditedJob):
    sft: Sft = Sft()

    @model_validator(mode="after")
    def _check_audit(self) -> Self:
        self.check_audit([], ["loss"])
        return self


def _splits(job: SftJob) -> Splits[Conversation]:
    return load_splits(job.data, read_conversation, job.seed, scorer=job.scorer)


def _rehearse(job: SftJob, dry_run: "DryRun") -> None:
    splits = _splits(job)
    dry_run.conversations("sft", splits.train, job.sft)
    dry_run.audit([conversation.last_question() for conversation in splits.eval])


def _train(context: Context[SftJob]) -> Summary:
    from refine_core.models.loading import ModelSpec
    from refine_core.stages.sft import train_sft

    job = context.job
    return train_sft(context, ModelSpec.of(job, job.model), _splits(job).train, job.sft)


def _audit(context: Context[SftJob]) -> Summary:
    from refine_core.models.labels import IGNORED
    from refine_core.models.logprobs import label_logprobs

    job = context.job
    splits, limit = _splits(job), job.sft.max_length

    def reference_loss(
        generator: "TokenGenerator", scored: Sequence[Scored], found: Findings
    ) -> None:
        """Each problem's first sample carries its loss."""
        found.explain(["loss"], "no reference reply starts within sft.max_length")
        owners, rows = [], []
        for conversation in splits.eval:
            for ids, labels in generator.chat.labelled(conversation.messages):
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
        samples = by_id(scored)
        for owner, [first, *_] in samples.items():
            first.note(loss=-fmean(tokens[owner]) if owner in tokens else None)

    problems = [conversation.last_question() for conversation in splits.eval]
    return audit_stage(context, ["sft"], problems, splits, reference_loss)


SFT = Method(
    SftJob,
    lambda job: [
        Stage("sft", _train, ("data.train", "sft")),
        Stage("audit", _audit, READS),
    ],
    lambda job: data_inputs(_splits(job), job),
    _rehearse,
    ask_model,
)
