"""`method: grpo` and `method: ppo`: reinforcement learning on the job's rewards, then audit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.run import ModelAudit
from refine_core.config.job import Sources
from refine_core.config.tools import ToolUse
from refine_core.context import Context
from refine_core.data.layouts.problems import read_conversation
from refine_core.data.records import Conversation
from refine_core.data.sources import digest, hold_out, load_training, prompt_of, weighted
from refine_core.methods.base import Method
from refine_core.methods.plain.sft import ToolSft
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Inputs, Stage
from refine_core.stages.builders import RewardedGrpo, RewardedPpo, grpo_stage, ppo_stage, sft_stage
from refine_core.stages.calibration import Unseen
from refine_core.stages.data import JobData, Rows
from refine_core.stages.objectives import REWARD, add_reward
from refine_core.stages.stage_reward import StageReward
from refine_core.storage import recorded

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

_SFT_DATA = "sft.data"


class WarmUp(ToolSft):
    """SFT before RL, for what a model never does by itself, such as calling a tool."""

    data: Sources = Field(description="Conversations, or problems with worked solutions.")


class _RewardedJob(AuditedJob):
    """The method's RL stage, and its section, have the method's name."""

    sft: WarmUp | None = Field(default=None, description="Fine-tune on conversations first.")

    metrics: ClassVar = REWARD

    @model_validator(mode="before")
    @classmethod
    def _warm_up_with_the_tools_of_rl(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        first, then = values.get("sft"), values.get(str(values.get("method")))
        if not (isinstance(first, dict) and isinstance(then, dict)):
            return values
        tools = {key: then[key] for key in ("tools", "environment") if key in then}
        is_valid = isinstance(ToolUse.attempt(tools), ToolUse)  # Else that section says why.
        return values | {"sft": tools | first} if is_valid else values

    @property
    def earlier_models(self) -> Sequence[str]:
        return ["sft"] if self.sft else []


class GrpoJob(_RewardedJob):
    grpo: RewardedGrpo = RewardedGrpo()


class PpoJob(_RewardedJob):
    ppo: RewardedPpo = RewardedPpo()


def _stages(job: _RewardedJob) -> list[Stage[Any]]:
    settings = getattr(job, job.method)
    build = grpo_stage if isinstance(job, GrpoJob) else ppo_stage
    data = JobData.problems(job, settings.needs_gold)
    shown = cache(partial(_warm_up_rows, job))
    stages = [_warm_up(job.sft, shown)] if job.sft else []
    stages.append(build(job.method, settings, data.train, "sft" if job.sft else "base"))
    reward, names = StageReward(job, job.method), [stage.name for stage in stages]
    unseen = Unseen(
        lambda _: hold_out(data.splits.train, settings.eval_size, job.seed, prompt_of)[1], shown
    )

    def measure(context: Context[Any], generator: "TokenGenerator", audited: ModelAudit) -> None:
        add_reward(reward, data.splits.eval, context, generator, audited)

    audit = audit_stage(job, data, names, measure=measure, live_rewards=reward.live, unseen=unseen)
    return [*stages, audit]


def _warm_up_rows(job: _RewardedJob) -> list[Conversation]:
    if not job.sft:
        return []
    loaded = [load_training(each, read_conversation, job.seed, job.scorer) for each in job.sft.data]
    rows = weighted(job.sft.data, loaded, job.seed, _SFT_DATA)
    recorded.verify(_SFT_DATA, partial(digest, rows))
    return rows


def _warm_up(how: WarmUp, load: Callable[[], list[Conversation]]) -> Stage[Any]:
    def inputs() -> Inputs:
        return Inputs({_SFT_DATA: digest(load())}, {_SFT_DATA: len(load())})

    rows = Rows(lambda _: load(), preview=load, inputs=inputs)
    return replace(sft_stage("sft", how, rows), by_content=(_SFT_DATA,))


GRPO = Method(GrpoJob, _stages, Path(__file__).with_name("grpo.yaml"))
PPO = Method(PpoJob, _stages, Path(__file__).with_name("ppo.yaml"))
