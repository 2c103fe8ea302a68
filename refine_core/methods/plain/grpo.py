"""`method: grpo`: reinforcement learning on built-in or the user's rewards, then audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from refine_core.audit import intervals
from refine_core.audit.report import Metrics
from refine_core.audit.run import audit_stage
from refine_core.audit.settings import Audit
from refine_core.config import Job
from refine_core.data.layouts import read_problem, read_prompt_row
from refine_core.data.records import Problem, Response
from refine_core.data.sources import Splits, load_splits
from refine_core.grading.trace import whole_text
from refine_core.methods.base import Inputs, Method, ask_model, check_baselines, data_inputs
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


class GrpoJob(Job):
    grpo: RewardedGrpo = RewardedGrpo()
    audit: Audit = Audit()

    @model_validator(mode="after")
    def _check_baselines(self) -> Self:
        check_baselines(self.audit, [])
        return self


def _splits(job: GrpoJob) -> Splits[Problem]:
    needs_gold = any(reward.function == "accuracy" for reward in job.grpo.rewards)
    return load_splits(job.data, read_problem if needs_gold else read_prompt_row, job.seed)


def _inputs(job: GrpoJob) -> Inputs:
    WeightedRewards(job.grpo.rewards)
    files = filter(None, (reward_file(reward.function) for reward in job.grpo.rewards))
    return data_inputs(_splits(job), job.audit, **{"grpo.rewards": " ".join(map(sha256, files))})


def _train(context: Context[GrpoJob]) -> Summary:
    from refine_core.inference.models import ModelSpec
    from refine_core.training.grpo import train_grpo

    job = context.job
    reward = WeightedRewards(job.grpo.rewards)
    return train_grpo(context, ModelSpec.of(job, job.model), _splits(job).train, reward, job.grpo)


def _audit(context: Context[GrpoJob]) -> Summary:
    from transformers import TrainerState

    job = context.job
    problems, reward = _splits(job).eval, WeightedRewards(job.grpo.rewards)
    by_id = {problem.id: problem for problem in problems}
    # A reward that follows a schedule is measured as it stands at the end of training.
    finished = TrainerState(global_step=1, max_steps=1)

    def mean_reward(generator: "OwnGenerator", responses: Sequence[Response]) -> Metrics:
        if not context.ranks.leads:
            return {}
        texts = [whole_text(r.response, r.reasoning) for r in responses]
        ids = [generator.chat.encode(text) for text in texts]
        scores = reward.score(Rollouts([by_id[r.id] for r in responses], texts, ids, finished))
        totals = [total(parts, reward.weights) for parts in scores.parts]
        known = [(t, str(r.id)) for t, r in zip(totals, responses, strict=True) if t is not None]
        if not known:
            return {"reward": intervals.undefined("no reward applies to any response")}
        return {"reward": intervals.mean([t for t, _ in known], [owner for _, owner in known])}

    return audit_stage(context, "grpo", problems, job.audit, mean_reward)


GRPO = Method(
    GrpoJob,
    lambda job: [
        Stage("grpo", _train, ("data.train", "grpo")),
        Stage("audit", _audit, ("data.eval", "audit")),
    ],
    _inputs,
    ask_model,
)
