"""Ending a training whose rewards give no score, before it exports the model that it began with."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice
from typing import Any

from refine_core.context import Context
from refine_core.data.layouts.problems import worked_answer
from refine_core.data.records import Problem
from refine_core.data.sources import sample
from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import GRADED, Reward, Rollouts, WeightedRewards

logger = logging.getLogger(__name__)

_PATIENCE_STEPS = 5
_TRIED_PROBLEMS = 2000
_TRIAL_SIZE = 32
_JUDGES_TRIALS = 2
_ACCURACY = RewardSpec(function="accuracy")


class RewardWatch:
    """A reward may apply to few rows, so one that gives no score is first tried on other problems.

    All ranks call each method with the same values, and all raise alike.
    """

    def __init__(
        self,
        context: Context[Any],
        chat: Chat,
        rank_group: RankGroup,
        reward: Reward,
        problems: Sequence[Problem],
    ) -> None:
        self._chat, self._rank_group = chat, rank_group
        self._reward, self._problems = reward, problems
        self._stage, self._seed = context.stage, context.job.seed
        self._never_scored, self._are_tried = list(reward.weights), False
        self._steps = self._unscored_steps = 0
        self._last: Rollouts | None = None

    def resume(self, log: Iterable[Mapping[str, Any]]) -> None:
        """Take note of the steps before a checkpoint."""
        for line in log:
            if line.get("unscored") is not None:
                names = self._reward.weights
                self._note([n for n in names if line.get(f"rewards/{n}/mean") is not None])

    def observe(self, rollouts: Rollouts, parts: Sequence[Mapping[str, float | None]]) -> None:
        """`rollouts` are this rank's, and `parts` are of all."""
        self._last = rollouts if rollouts.texts else self._last
        self._note({name for own in parts for name, value in own.items() if value is not None})
        if self._unscored_steps and self._unscored_steps % _PATIENCE_STEPS == 0:
            self._require_scores(self._reward.weights, is_stalled=True)
        elif self._steps >= _PATIENCE_STEPS:
            self._try_never_scored()

    def finish(self) -> None:
        """Call it before the export: a stage may have fewer steps than the patience."""
        if not self._steps:
            return
        if self._unscored_steps == self._steps:
            self._require_scores(self._reward.weights, is_stalled=True)
            raise InputError(
                f"{self._stage}: no completion of any step got a score, so nothing was learned. "
                f"Train on rows to which the rewards apply, or raise {self._stage}.max_steps."
            )
        self._try_never_scored()
        for name in self._never_scored:
            logger.warning(
                f"{self._stage}: the reward {name} applied to no completion, and had no effect."
            )

    def _note(self, scored: Collection[str]) -> None:
        self._steps += 1
        self._unscored_steps = 0 if scored else self._unscored_steps + 1
        self._never_scored = [name for name in self._never_scored if name not in scored]

    def _try_never_scored(self) -> None:
        if self._never_scored and not self._are_tried:
            self._are_tried = True
            self._require_scores(self._never_scored, is_stalled=False)

    def _require_scores(self, names: Iterable[str], is_stalled: bool) -> None:
        own = self._reward if isinstance(self._reward, WeightedRewards) else None
        specs, last = own.specs if own else {}, self._last
        steps = self._unscored_steps if is_stalled else self._steps

        def check() -> None:
            if not last:  # It has resumed after its last step, or this rank's episodes all failed.
                return
            for name in names:
                spec = specs.get(name, _ACCURACY)
                most = _JUDGES_TRIALS if spec.judge else None
                trials = islice(self._trials(last, is_stalled), most)
                if any(x is not None for trial in trials for x in self._values(name, trial)):
                    continue
                # Beside a reward that scores, one may be for a behaviour that has not come up.
                if is_stalled or not (own and own.only_declines(name)):
                    raise InputError(
                        f"{self._stage}: the reward {name} has scored no completion in {steps} "
                        f"steps, and none for other rows either. {_fix(spec)} "
                        "All stored work is kept."
                    )

        self._rank_group.from_lead(check)

    def _values(self, name: str, rollouts: Rollouts) -> Sequence[float | None]:
        if isinstance(self._reward, WeightedRewards):
            return self._reward.values_of(name, rollouts)
        return [parts[name] for parts in self._reward.score(rollouts).parts]

    def _trials(self, last: Rollouts, is_stalled: bool) -> Iterator[Rollouts]:
        """The last step's completions, for other problems.

        While the model learns from another reward, this one may come to apply. So it also gets
        each problem's own answer, as in the last step of training.
        """
        final = copy(last.trainer_state)
        final.global_step = final.max_steps - 1
        chosen = sample(self._problems, _TRIED_PROBLEMS, self._seed)
        for start in range(0, len(chosen), _TRIAL_SIZE):
            problems = chosen[start : start + _TRIAL_SIZE]
            rows = [(start + row) % len(last.texts) for row in range(len(problems))]
            texts, ids = [last.texts[row] for row in rows], [last.ids[row] for row in rows]
            played = [last.episodes[row] for row in rows if last.episodes]
            yield Rollouts(problems, texts, ids, last.trainer_state, played)
            if not is_stalled:
                texts = [worked_answer(p) or text for p, text in zip(problems, texts, strict=True)]
                played = [e.answering(text) for e, text in zip(played, texts, strict=False)]
                yield Rollouts(problems, texts, [*map(self._chat.encode, texts)], final, played)


def _fix(spec: RewardSpec) -> str:
    if spec.judge:
        return "The judge's replies hold no rating. Raise its max_tokens, or use another judge."
    if spec.model:
        return (
            "The conversations are too long for its model, or the model gives NaN. "
            "Lower max_completion_length, or use another model."
        )
    if spec.function in GRADED:
        return "The scorer judges no answer. Correct the golds or the job's `scorer`."
    return "It returns only None or NaN. Return a number where it applies, or remove it."
