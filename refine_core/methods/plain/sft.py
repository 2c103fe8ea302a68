"""`method: sft`: fine-tune on conversations, then audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from refine_core.audit import intervals
from refine_core.audit.report import Metrics
from refine_core.audit.run import audit_stage
from refine_core.audit.settings import Audit
from refine_core.config import Job
from refine_core.data.layouts import read_conversation
from refine_core.data.records import Conversation, Response
from refine_core.data.sources import Splits, load_splits
from refine_core.methods.base import Method, ask_model, check_baselines, data_inputs
from refine_core.stages import Context, Stage, Summary
from refine_core.training.settings import Sft

if TYPE_CHECKING:
    from refine_core.inference.local import OwnGenerator


class SftJob(Job):
    sft: Sft = Sft()
    audit: Audit = Audit()

    @model_validator(mode="after")
    def _check_baselines(self) -> Self:
        check_baselines(self.audit, [])
        return self


def _splits(job: SftJob) -> Splits[Conversation]:
    return load_splits(job.data, read_conversation, job.seed)


def _train(context: Context[SftJob]) -> Summary:
    from refine_core.inference.models import ModelSpec
    from refine_core.training.sft import train_sft

    job = context.job
    return train_sft(context, ModelSpec.of(job, job.model), _splits(job).train, job.sft)


def _audit(context: Context[SftJob]) -> Summary:
    from refine_core.inference.chat import IGNORED
    from refine_core.inference.scoring import label_logprobs

    job = context.job
    conversations, limit = _splits(job).eval, job.sft.max_length

    def reference_loss(generator: "OwnGenerator", _: Sequence[Response]) -> Metrics:
        owners, rows = [], []
        for conversation in conversations:
            for ids, labels in generator.chat.labelled(conversation.messages):
                if any(label != IGNORED for label in labels[:limit]):
                    owners.append(str(conversation.id))
                    rows.append((ids[:limit], labels[:limit]))
        if not rows:
            return {"loss": intervals.undefined("no reference reply starts within sft.max_length")}
        logprobs = label_logprobs(
            generator.model, rows, title="reference replies scored", journal=generator.journal
        )
        return {"loss": intervals.mean([-sum(p) / len(p) for p in logprobs], owners, floor=0.0)}

    problems = [conversation.last_question() for conversation in conversations]
    return audit_stage(context, "sft", problems, job.audit, reference_loss)


SFT = Method(
    SftJob,
    lambda job: [
        Stage("sft", _train, ("data.train", "sft")),
        Stage("audit", _audit, ("data.eval", "audit")),
    ],
    lambda job: data_inputs(_splits(job), job.audit),
    ask_model,
)
