"""The stages that train, as a recipe lists them. Building one imports no torch and reads no data.

Each has the name of the job's section that holds its settings, and starts from the model of the
stage `start`; for `base`, from the job's own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from refine_core.config.job import Job, Settings
from refine_core.config.tools import ToolUse
from refine_core.config.training import ConfidenceRequest, Grpo, Online, Ppo, Sft
from refine_core.context import Context, Summary
from refine_core.data.records import Conversation, Problem
from refine_core.errors import Faults
from refine_core.rollouts.calibration import CALIBRATION
from refine_core.rollouts.reward_specs import RewardSpec, RewardSpecs
from refine_core.rollouts.rewards import GRADED, Reward, WeightedRewards, check_rewards
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.base import Inputs, Rl, Stage, model_spec
from refine_core.stages.data import Rows
from refine_core.storage import recorded

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun


_ACCURACY = RewardSpec(function="accuracy")


class Rewarded(ConfidenceRequest, ToolUse):
    rewards: RewardSpecs = Field(
        default=[_ACCURACY],
        description="Summed by weight. An environment's `get_reward` replaces the default.",
    )

    @model_validator(mode="before")
    @classmethod
    def _leave_the_default_to_an_environment(cls, values: Any) -> Any:
        is_played = isinstance(values, dict) and values.get("environment")
        return {"rewards": []} | values if is_played else values

    @model_validator(mode="before")
    @classmethod
    def _ask_for_the_confidence_that_is_rewarded(cls, values: Any) -> Any:
        given = values.get("rewards") if isinstance(values, dict) else None
        for each in given if isinstance(given, list | tuple) else [given]:
            own = each.get("function") if isinstance(each, dict) else each
            if getattr(own, "function", own) == CALIBRATION:
                return {"ask_confidence": True} | values
        return values

    @model_validator(mode="after")
    def _require_that_right_beats_wrong(self) -> Self:
        for reward in self.rewards if self.rewards_confidence else ():
            if reward.function in GRADED and reward.weight < 0:
                raise ValueError(
                    f"the reward {reward.title} has the weight {reward.weight:g}, so a wrong "
                    "answer could earn more than a right one. Beside `calibration`, use 0 or more."
                )
        return self

    @model_validator(mode="after")
    def _require_a_reward(self) -> Self:
        if not (self.rewards or self.environment):
            raise ValueError("rewards is empty. List at least one, such as `accuracy`.")
        return self

    @property
    def needs_gold(self) -> bool:
        return any(reward.function in GRADED for reward in self.rewards)

    @property
    def rewards_confidence(self) -> bool:
        return any(reward.function == CALIBRATION for reward in self.rewards)

    @property
    def binds_audit(self) -> bool:
        return self.ask_confidence or self.rewards_confidence


class RewardedGrpo(Rewarded, Grpo):
    """The settings of GRPO, with the rewards that the job lists."""


class RewardedPpo(Rewarded, Ppo):
    """The settings of PPO, with the rewards that the job lists."""


def sft_stage(
    name: str, settings: Sft, data: Rows[Conversation], start: str = "base"
) -> Stage[Any]:
    """Supervised fine-tuning on conversations."""

    def run(context: Context[Any]) -> Summary:
        from refine_core.stages.sft import train_sft

        chosen = data.select(context)
        return chosen.summary | train_sft(
            context, model_spec(context, start), chosen.rows, settings
        )

    def dry_run(check: "DryRun") -> None:
        check.conversations(name, data.preview(), settings)

    reads = (*data.reads, name)
    return Stage(name, run, reads, settings=settings, inputs=data.inputs, dry_run=dry_run)


def grpo_stage(
    name: str,
    settings: Grpo,
    data: Rows[Problem],
    start: str = "base",
    reward: Reward | None = None,
) -> Stage[Any]:
    """GRPO on problems. Without a `reward`, the settings list the rewards."""

    def run(context: Context[Any]) -> Summary:
        from refine_core.stages.grpo import train_grpo

        chosen, spec = data.select(context), model_spec(context, start)
        paid = reward or listed_rewards(context.job, name, settings)
        held = chosen.held or ()
        return chosen.summary | train_grpo(context, spec, chosen.rows, paid, settings, held)

    fix = "GRPO needs a causal one. Use such a model, or `method: ppo`."
    return replace(_online_stage(name, settings, data, run, fix), rl=Rl(start, reward))


def ppo_stage(
    name: str, settings: Ppo, data: Rows[Problem], start: str = "base", reward: Reward | None = None
) -> Stage[Any]:
    """PPO on problems. Without a `reward`, the settings list the rewards."""

    def run(context: Context[Any]) -> Summary:
        from refine_core.stages.ppo import train_ppo

        chosen, spec = data.select(context), model_spec(context, start)
        paid = reward or listed_rewards(context.job, name, settings)
        return chosen.summary | train_ppo(context, spec, chosen.rows, paid, settings, chosen.held)

    return replace(_online_stage(name, settings, data, run), rl=Rl(start, reward))


def listed_rewards(job: Job, stage: str, settings: Settings) -> WeightedRewards:
    if not isinstance(settings, Rewarded):
        raise TypeError(f"The stage {stage} needs a `reward`, or settings that list `rewards`.")
    recorded.verify(f"{stage}.rewards", lambda: check_rewards(settings.rewards))
    own = Toolbox(settings).reward_name if settings.environment else None
    return WeightedRewards(settings.rewards or ([] if own else [_ACCURACY]), job, own)


def _online_stage(
    name: str,
    settings: Online,
    data: Rows[Problem],
    run: Callable[[Context[Any]], Summary],
    if_not_causal: str | None = None,
) -> Stage[Any]:
    listed = settings if isinstance(settings, Rewarded) else None
    needs_gold = bool(listed and listed.needs_gold)

    def inputs() -> Inputs:
        with (faults := Faults()).caught():
            own = Inputs({f"{name}.rewards": check_rewards(listed.rewards)} if listed else {})
        with faults.caught():
            found = data.inputs()
        faults.raise_any()
        if needs_gold:
            own = replace(own, graded={"data.train": data.preview()}, learns_from_gold=True)
        return found | own

    def dry_run(check: "DryRun") -> None:
        if if_not_causal:
            check.require_causal(if_not_causal)
        if problems := data.preview():
            check.sampling(name, problems, settings)
            if listed and listed.rewards_confidence and not listed.ask_confidence:
                check.confidence_is_asked(name, problems)
            with check.faults.caught():
                check.rewards(problems, listed.rewards if listed else [], settings)

    reads = (*data.reads, name, *["scorer"] * (needs_gold or bool(listed and not listed.rewards)))
    return Stage(name, run, reads, settings=settings, inputs=inputs, dry_run=dry_run)
