"""`method: grpo` and `method: ppo`: reinforcement learning on the job's rewards, then audit."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.run import ModelAudit
from refine_core.context import Context
from refine_core.data.records import Problem
from refine_core.methods.base import Method
from refine_core.rollouts.rewards import Rollouts, total
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage
from refine_core.stages.builders import (
    RewardedGrpo,
    RewardedPpo,
    grpo_stage,
    listed_rewards,
    ppo_stage,
)
from refine_core.stages.data import JobData

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

_REWARD = MetricSpec("`method: grpo` or `ppo`: mean of the job's weighted reward", 1, "number")


class _RewardedJob(AuditedJob):
    """The method's one training stage, and its section, have the method's name."""

    metrics: ClassVar = section("Training objective", {"reward": _REWARD}, "Changes")


class GrpoJob(_RewardedJob):
    grpo: RewardedGrpo = RewardedGrpo()


class PpoJob(_RewardedJob):
    ppo: RewardedPpo = RewardedPpo()


def _stages(job: _RewardedJob) -> list[Stage[Any]]:
    settings, build = (
        getattr(job, job.method),
        grpo_stage if isinstance(job, GrpoJob) else ppo_stage,
    )
    data = JobData.problems(job, settings.needs_gold)
    return [
        build(job.method, settings, data.train),
        audit_stage(job, data, [job.method], measure=partial(_add_rewards, data)),
    ]


def _add_rewards(
    data: JobData[Problem], context: Context[Any], generator: "TokenGenerator", audited: ModelAudit
) -> None:
    from transformers import TrainerState

    if not context.ranks.leads:
        return
    job, rows, by_id = context.job, audited.rows, {each.id: each for each in data.splits.eval}
    audited.found.explain(["reward"], "no reward applies to any response")
    texts = [row.text for row in rows]
    ids = [generator.chat.encode(text) for text in texts]
    generator.close()  # A reward model needs the room that vLLM took.
    reward = listed_rewards(job, job.method, getattr(job, job.method))
    # A reward that follows a schedule is measured as it stands at the end of training.
    finished = TrainerState(global_step=1, max_steps=1)
    scores = reward.score(Rollouts([by_id[r.response.id] for r in rows], texts, ids, finished))
    for row, parts in zip(rows, scores.parts, strict=True):
        row.note(reward=total(parts, reward.weights))


GRPO = Method(GrpoJob, _stages, Path(__file__).with_name("grpo.yaml"))
PPO = Method(PpoJob, _stages, Path(__file__).with_name("ppo.yaml"))
