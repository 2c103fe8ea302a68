"""`method: grpo`: reinforcement learning on built-in or the user's rewards, then audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from refine_core.audit.job import READS, AuditedJob
from refine_core.audit.scored import Findings, Scored
from refine_core.audit.stage import audit_stage
from refine_core.data.layouts import read_problem, read_prompt_row
from refine_core.data.records import Problem
from refine_core.data.sources import Splits, load_splits
from refine_core.methods.base import Inputs, Method, ask_model, data_inputs
from refine_core.stages import Context, Stage, Summary
from refine_core.storage.files import sha256
from refine_core.training.rewards import Rollouts, WeightedRewards, reward_file, total
from refine_core.training.settings import Grpo, RewardSpec, RewardSpecs

if TYPE_CHECKING:
    from refine_core.inference.local import OwnGenerator


class RewardedGrpo(Grpo):
    rewards: RewardSpecs = Field(
        default=[RewardSpec(function="accuracy")], description="Summed by weight."
    )


class GrpoJob(AuditedJob):
    grpo: RewardedGrpo = RewardedGrpo()

    @model_validator(mode="after")
    def _check_audit(self) -> Self:
        self.check_audit([], ["reward"])
        return self


def _splits(job: GrpoJob) -> Splits[Problem]:
    needs_gold = any(reward.function == "accuracy" for reward in job.grpo.rewards)
    return load_splits(job.data, read_problem if needs_gold else read_prompt_row, job.seed)


def _inputs(job: GrpoJob) -> Inputs:
    WeightedRewards(job.grpo.rewards)
    files = filter(None, (reward_file(reward.function) for reward in job.grpo.rewards))
    return data_inputs(_splits(job), job, **{"grpo.rewards": " ".join(map(sha256, files))})


def _train(context: Context[GrpoJob]) -> Summary:
    from refine_core.inference.models import ModelSpec
    from refine_core.training.grpo import train_grpo

    job = context.job
    reward = WeightedRewards(job.grpo.rewards)
    return train_grpo(context, ModelSpec.of(job, job.model), _splits(job).train, reward, job.grpo)


def _audit(context: Context[GrpoJob]) -> Summary:
    from transformers import TrainerState

    job = context.job
    splits, reward = _splits(job), WeightedRewards(job.grpo.rewards)
    by_id = {problem.id: problem for problem in splits.eval}
    # A reward that follows a schedule is measured as it stands at the end of training.
    finished = TrainerState(global_step=1, max_steps=1)

    def add_rewards(generator: "OwnGenerator", rows: Sequence[Scored], found: Findings) -> None:
        if not context.ranks.leads:
            return
        found.explain(["reward"], "no reward applies to any response")
        texts = [row.text for row in rows]
        ids = [generator.chat.encode(text) for text in texts]
        scores = reward.score(Rollouts([by_id[r.response.id] for r in rows], texts, ids, finished))
        for row, parts in zip(rows, scores.parts, strict=True):
            row.note(reward=total(parts, reward.weights))

    return audit_stage(context, ["grpo"], splits.eval, splits.train, add_rewards)


GRPO = Method(
    GrpoJob,
    lambda job: [
        Stage("grpo", _train, ("data.train", "grpo")),
        Stage("audit", _audit, READS),
    ],
    _inputs,
    ask_model,
)
