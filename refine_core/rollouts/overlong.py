"""DAPO's soft overlong punishment (Yu et al., arXiv 2503.14476), as one more part of a reward."""

from dataclasses import replace

from refine_core.config.training import Online
from refine_core.errors import InputError
from refine_core.rollouts.rewards import Reward, Rollouts, Scores, total

PART = "overlong_penalty"


def overlong_penalty(tokens: int, how: Online) -> float:
    """0 until the last `soft_punish_cache` tokens, over which it falls evenly to -1."""
    most, cache = how.max_completion_length, how.soft_punish_cache
    if not cache:
        return 0.0
    cache = cache * most if cache < 1 else cache
    return max(-1.0, min(0.0, (most - cache - tokens) / cache))


def penalized(reward: Reward, how: Online) -> Reward:
    return _Penalized(reward, how) if how.soft_punish_cache else reward


class _Penalized:
    """An unscored completion stays so: with the penalty alone, it would count as a wrong answer."""

    def __init__(self, reward: Reward, how: Online) -> None:
        if PART in reward.weights:
            raise InputError(
                f"soft_punish_cache is logged as {PART}, and so is one of the rewards. "
                "Give that reward another `name`."
            )
        self._reward, self._how = reward, how
        self.weights = {**reward.weights, PART: 1.0}

    def score(self, rollouts: Rollouts) -> Scores:
        scores, parts = self._reward.score(rollouts), []
        for own, ids in zip(scores.parts, rollouts.ids, strict=True):
            is_scored = total(own, self.weights) is not None
            parts.append(own | {PART: overlong_penalty(len(ids), self._how) if is_scored else None})
        return replace(scores, parts=parts)
