"""`method: grpo` and `method: ppo`: reinforcement learning on the job's rewards, then audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from refine_core.audit.job import READS, AuditedJob
from refine_core.audit.scored import Findings, Scored
from refine_core.config.job import Settings
from refine_core.config.training import Grpo, Ppo
from refine_core.context import Context, Summary
from refine_core.data.layouts.problems import read_problem, read_prompt_row
from refine_core.data.records import Problem
from refine_core.data.sources import Splits, load_splits
from refine_core.errors import Faults
from refine_core.methods.base import Inputs, Method, ask_model, data_inputs, rewarding_gold
from refine_core.rollouts.reward_specs import RewardSpec, RewardSpecs
from refine_core.rollouts.rewards import Rollouts, WeightedRewards, check_rewards, total
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage
from refine_core.storage import recorded

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator
    from refine_core.stages.dry_run import DryRun


class Rewarded(Settings):
    rewards: RewardSpecs = Field(
        default=[RewardSpec(function="accuracy")], description="Summed by weight."
    )


class RewardedGrpo(Rewarded, Grpo):
    pass


class RewardedPpo(Rewarded, Ppo):
    pass


class _RewardedJob(AuditedJob):
    """The method's one training stage, and its section, have the method's name."""

    @property
    def rewards(self) -> list[RewardSpec]:
        section: Rewarded = getattr(self, self.method)
        return section.rewards

    @property
    def needs_gold(self) -> bool:
        return any(reward.function == "accuracy" for reward in self.rewards)

    @model_validator(mode="after")
    def _check_audit(self) -> Self:
        self.check_audit([], ["reward"])
        return self


class GrpoJob(_RewardedJob):
    grpo: RewardedGrpo = RewardedGrpo()


class PpoJob(_RewardedJob):
    ppo: RewardedPpo = RewardedPpo()


def _splits(job: _RewardedJob) -> Splits[Problem]:
    return load_splits(
        job.data, read_problem if job.needs_gold else read_prompt_row, job.seed, scorer=job.scorer
    )


def _rewards(job: _RewardedJob) -> WeightedRewards:
    recorded.verify(f"{job.method}.rewards", lambda: check_rewards(job.rewards))
    return WeightedRewards(job.rewards, job)


def _inputs(job: _RewardedJob) -> Inputs:
    with (faults := Faults()).caught():
        files = {f"{job.method}.rewards": check_rewards(job.rewards)}
    with faults.caught():
        splits = _splits(job)
    faults.raise_any()
    inputs = data_inputs(splits, job, **files)
    return rewarding_gold(inputs, splits.train) if job.needs_gold else inputs


def _rehearse(job: Any, dry_run: "DryRun") -> None:
    if isinstance(job, GrpoJob):
        dry_run.require_causal("GRPO needs a causal one. Use such a model, or `method: ppo`.")
    splits = _splits(job)
    dry_run.sampling(job.method, splits.train, getattr(job, job.method))
    dry_run.audit(splits.eval)
    dry_run.rewards(splits.train, job.rewards)


def _train(context: Context[Any]) -> Summary:
    from refine_core.models.loading import ModelSpec

    job = context.job
    given = (ModelSpec.of(job, job.model), _splits(job).train, _rewards(job))
    if isinstance(job, PpoJob):
        from refine_core.stages.ppo import train_ppo

        return train_ppo(context, *given, job.ppo)
    from refine_core.stages.grpo import train_grpo

    return train_grpo(context, *given, job.grpo)


def _audit(context: Context[Any]) -> Summary:
    from transformers import TrainerState

    job = context.job
    splits = _splits(job)
    by_id = {problem.id: problem for problem in splits.eval}
    # A reward that follows a schedule is measured as it stands at the end of training.
    finished = TrainerState(global_step=1, max_steps=1)

    def add_rewards(generator: "TokenGenerator", rows: Sequence[Scored], found: Findings) -> None:
        if not context.ranks.leads:
            return
        found.explain(["reward"], "no reward applies to any response")
        texts = [row.text for row in rows]
        ids = [generator.chat.encode(text) for text in texts]
        generator.close()  # A reward model needs the room that vLLM took.
        reward = _rewards(job)
        scores = reward.score(Rollouts([by_id[r.response.id] for r in rows], texts, ids, finished))
        for row, parts in zip(rows, scores.parts, strict=True):
            row.note(reward=total(parts, reward.weights))

    return audit_stage(context, [job.method], splits.eval, splits, add_rewards)


def _stages(job: _RewardedJob) -> list[Stage[Any]]:
    reads = ("data.train", job.method, *["scorer"] * job.needs_gold)
    return [Stage(job.method, _train, reads), Stage("audit", _audit, READS)]


GRPO = Method(GrpoJob, _stages, _inputs, _rehearse, ask_model)
PPO = Method(PpoJob, _stages, _inputs, _rehearse, ask_model)
