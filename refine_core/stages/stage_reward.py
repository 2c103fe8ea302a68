"""An RL stage's reward, on the responses of an audit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from refine_core.audit.job import AuditedJob
from refine_core.config.tools import ToolUse
from refine_core.config.training import Online
from refine_core.data.records import Problem, Response
from refine_core.errors import RefineError, StoppedError, TransientError
from refine_core.grading.trace import whole_text
from refine_core.rollouts import overlong
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import Reward, Rollouts, WeightedRewards, total
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.builders import Rewarded, listed_rewards
from refine_core.telemetry import life
from refine_core.user_code.functions import is_own, located

Parts = Mapping[str, float | None]
Encode = Callable[[str], list[int]]
OTHER_ENVIRONMENT = "the audit has not the environment of training"


class RewardError(RefineError):
    """The reward cannot score the audit's problems, which may lack what training's rows have."""


@dataclass(frozen=True)
class StageReward:
    job: AuditedJob
    stage: str
    own: Reward | None = None
    """The method's. Without it, the stage's settings list the rewards."""

    @property
    def settings(self) -> Online:
        found: Online = attrgetter(self.stage)(self.job)
        return found

    @property
    def applies(self) -> bool:
        return getattr(self.settings, "environment", None) in (None, self.job.audit.environment)

    @cached_property
    def weights(self) -> dict[str, float]:
        """Found without loading a model."""
        weights = {spec.title: spec.weight for spec in self._listed} | {**self._live.weights}
        if not weights:  # An environment without a reward of its own.
            weights = {"accuracy": 1.0}
        return weights | ({overlong.PART: 1.0} if self.settings.soft_punish_cache else {})

    @property
    def of_form(self) -> list[str]:
        """The parts that are known to ignore the answer."""
        return [overlong.PART, *(s.title for s in self._listed if s.function == "think_format")]

    def live(self, episodes: Sequence[Episode]) -> list[Parts]:
        """The parts that can read an environment or an episode's tokens. No model is loaded."""
        whole = [each for each in episodes if self.applies and not each.fault]
        with life.allowance(len(whole)):
            parts = iter(self._live.score(Rollouts.of(whole, _finished())).parts if whole else ())
        return [next(parts) if whole and not each.fault else {} for each in episodes]

    def open(self) -> Reward:
        """This loads the reward models."""
        return self.own or listed_rewards(self._as_trained, self.stage, self.settings)

    def score(
        self,
        reward: Reward,
        answered: Sequence[tuple[Problem, Response]],
        encode: Encode,
        known: Sequence[Parts],
    ) -> list[Parts]:
        """`reward` is what `open` gave, and `known` has what `live` gave each response."""
        found: list[Parts] = [dict.fromkeys(self.weights)] * len(answered)
        places = [place for place, (_, response) in enumerate(answered) if not response.fault]
        if not places:
            return found
        rollouts = Rollouts.of([_episode(*answered[i], encode) for i in places], _finished())
        scores = [known[place] for place in places]
        with life.allowance(len(places)):
            if isinstance(reward, WeightedRewards):
                scores = [*reward.score(rollouts, scores).parts]
            elif not all(parts.keys() >= reward.weights.keys() for parts in scores):
                scores = [*reward.score(rollouts).parts]
        for place, parts, ids in zip(places, scores, rollouts.ids, strict=True):
            if total(parts, self.weights) is not None:
                tokens = answered[place][1].tokens or len(ids)
                every = {overlong.PART: overlong.overlong_penalty(tokens, self.settings), **parts}
                found[place] = {name: every.get(name) for name in self.weights}
        return found

    @property
    def _as_trained(self) -> AuditedJob:
        """In a pipeline, the stage's entry may have a scorer of its own."""
        own = getattr(getattr(self.job, self.stage.partition(".")[0]), "scorer", None)
        return self.job.model_copy(update={"scorer": own}) if own else self.job

    @property
    def _listed(self) -> Sequence[RewardSpec]:
        settings = self.settings
        return settings.rewards if isinstance(settings, Rewarded) and not self.own else ()

    @cached_property
    def _live(self) -> Reward:
        if self.own:
            return self.own
        how = self.settings
        name = Toolbox(how).reward_name if isinstance(how, ToolUse) and how.environment else None
        functions = [spec for spec in self._listed if is_own(spec.function or "")]
        return WeightedRewards(functions, self._as_trained, name)


def guarded(score: Callable[..., list[Parts]], *given: Any) -> list[Parts]:
    """An outage stops the audit, which then resumes. Any other fault must not cost the report."""
    try:
        return score(*given)
    except (StoppedError, TransientError):
        raise
    except RefineError as error:
        raise RewardError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RewardError(located(error)) from None


def _episode(problem: Problem, response: Response, encode: Encode) -> Episode:
    ids = encode(text := whole_text(response.response, response.reasoning))
    asked, turns = replace(problem, question=response.question), [*response.turns]
    made = Episode(asked, 0, [], turns=turns, token_ids=ids, loss_mask=[True] * len(ids))
    return made if turns else made.answering(text)


def _finished() -> Any:
    """A reward that follows a schedule is measured as it stands at the end of training."""
    from transformers import TrainerState

    return TrainerState(global_step=1, max_steps=1)
