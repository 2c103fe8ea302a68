"""A reward model's stages: one training, and the audit."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refine_core.audit.job import READS
from refine_core.config.reward_model import MARGIN
from refine_core.context import Context, Summary
from refine_core.data.columns.names import plain_name
from refine_core.data.records import Preference
from refine_core.errors import InputError, excerpt
from refine_core.methods.base import Method
from refine_core.methods.reward_model.audit import audit
from refine_core.methods.reward_model.settings import STAGE, RewardModelJob
from refine_core.stages.audit import audit_inputs
from refine_core.stages.base import Inputs, Stage, model_spec
from refine_core.stages.pairs import preference_data

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun


def _stages(job: RewardModelJob) -> list[Stage[Any]]:
    data, settings = preference_data(job), job.reward_model

    def train(context: Context[RewardModelJob]) -> Summary:
        from refine_core.stages.reward_model import train_reward_model

        spec = model_spec(context, "base")
        return train_reward_model(context, spec, with_margins(job, data.splits.train), settings)

    def inputs() -> Inputs:
        with_margins(job, data.splits.train)
        return data.inputs()

    def dry_run(check: "DryRun") -> None:
        from refine_core.stages.reward_model import check_rows

        with check.faults.caught():
            check_rows(check, STAGE, with_margins(job, data.splits.train), settings)

    def check_baseline(check: "DryRun") -> None:
        from refine_core.models.classifier import has_head

        if job.audit.baselines and not has_head(check.spec.config):
            raise InputError(
                f"audit.baselines: {job.model} is not a reward model, so it has no scores to "
                "audit. Remove `base`. The baseline that picks by length is always reported."
            )

    return [
        Stage(
            STAGE, train, ("data.train", STAGE), settings=settings, inputs=inputs, dry_run=dry_run
        ),
        Stage(
            "audit",
            lambda context: audit(context, data.splits),
            READS,
            inputs=lambda: data.inputs() | audit_inputs(job, data.splits, uses_grader=False),
            dry_run=check_baseline,
        ),
    ]


def with_margins(job: RewardModelJob, records: Sequence[Preference]) -> list[Preference]:
    """Each keeps one column: its margin, as a number. A record also holds the ignored columns."""
    ignores = {MARGIN in map(plain_name, source.ignore_columns) for source in job.data.train}
    if len(ignores) > 1:
        raise InputError(
            f"data.train: put `{MARGIN}` in ignore_columns of all sources, or of none."
        )
    return [replace(r, columns={} if True in ignores else {MARGIN: _margin(r)}) for r in records]


def _margin(record: Preference) -> float:
    if (given := record.columns.get(MARGIN)) in (None, ""):
        return 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(given, bool) and math.isfinite(margin := float(given)):
            return margin
    raise InputError(
        f"data.train: the row with id {excerpt(record.id)} has the margin {excerpt(given)}. Give "
        f"a number, or add `{MARGIN}` to the source's ignore_columns."
    )


def _ask(
    context: Context[RewardModelJob],
    question: str,
    *,
    reply: Annotated[
        list[str] | None, typer.Option(help="Reward model: an answer to score. Repeat it.")
    ] = None,
) -> str:
    if not reply:
        raise InputError(
            "A reward model writes no answers, but scores yours. Give each as --reply TEXT."
        )
    from refine_core.models.reward_model import RewardModel

    reply = [reply] if isinstance(reply, str) else reply  # From Python, one text is no list.
    model = RewardModel(model_spec(context, context.stage))
    scores = model.score([[{"role": "user", "content": question}]] * len(reply), reply)
    if None in scores:
        raise InputError(
            f"With reply {scores.index(None) + 1}, the conversation is longer than the "
            f"{model.limit} tokens that the model reads. Shorten it."
        )
    return "\n".join(f"{score:+.4f}  {text}" for score, text in zip(scores, reply, strict=True))


REWARD_MODEL = Method(
    RewardModelJob,
    _stages,
    Path(__file__).with_name("reward_model.yaml"),
    _ask,
    is_policy=False,
    needs_own_audit=True,
)
