"""Crystal's reward, its ways to combine statements, and its schedule. None needs a model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, Self

Scores = Sequence[float]
"""One for each of a question's choices: its letter's logit."""
Shape = Literal[
    "tanh_margin",
    "sign_margin",
    "probability",
    "probability_gain",
    "score",
    "score_gain",
    "tanh_probability",
    "sign_probability",
]
Rule = Literal["max", "moe", "poe", "majority"]
WITHOUT_BASELINE: tuple[Shape, ...] = ("probability", "score")


def best(values: Sequence[float]) -> int:
    """The first of the largest."""
    return max(range(len(values)), key=values.__getitem__)


def log_softmax(scores: Scores) -> list[float]:
    top = max(scores)
    total = math.log(sum(math.exp(score - top) for score in scores))
    return [score - top - total for score in scores]


def _margin(scores: Scores, gold: int) -> float:
    return scores[gold] - max(score for i, score in enumerate(scores) if i != gold)


def _probability(scores: Scores, gold: int) -> float:
    return math.exp(log_softmax(scores)[gold])


def _above_chance(scores: Scores, gold: int) -> float:
    return round(_probability(scores, gold) - 1 / len(scores), 12)


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)


_MERITS: dict[Shape, Callable[[Scores, int], float]] = {
    "tanh_margin": lambda scores, gold: 0.5 * math.tanh(_margin(scores, gold)),
    "sign_margin": lambda scores, gold: 0.5 * _sign(_margin(scores, gold)),
    "probability": _probability,
    "probability_gain": _probability,
    "score": lambda scores, gold: scores[gold],
    "score_gain": lambda scores, gold: scores[gold],
    "tanh_probability": lambda scores, gold: 0.5 * math.tanh(_above_chance(scores, gold)),
    "sign_probability": lambda scores, gold: 0.5 * _sign(_above_chance(scores, gold)),
}


def reward(informed: Scores, bare: Scores, gold: int, shape: Shape = "tanh_margin") -> float:
    """How much a statement helps: from the scores with it, and those without."""
    merit = _MERITS[shape]
    return merit(informed, gold) - (0 if shape in WITHOUT_BASELINE else merit(bare, gold))


@dataclass(frozen=True)
class Decision:
    choice: int
    probability: float
    """The choice's total, but under `poe` and `majority` its share of all totals."""
    statement: int
    """The one that gives the choice its highest probability."""
    totals: list[float]


def combine(statements: Sequence[Scores], rule: Rule) -> Decision:
    """A statement that was sampled twice is given twice."""
    logs = [log_softmax(scores) for scores in statements]
    by_choice = list(zip(*logs, strict=True))
    if rule == "majority":
        votes = [best(row) for row in logs]
        totals = [float(votes.count(choice)) for choice in range(len(by_choice))]
    elif rule == "moe":
        totals = [fmean(map(math.exp, column)) for column in by_choice]
    else:
        totals = [math.exp((max if rule == "max" else fmean)(column)) for column in by_choice]
    choice = best(totals)
    probability = totals[choice] if rule == "max" else totals[choice] / (sum(totals) or 1)
    return Decision(choice, probability, best(by_choice[choice]), totals)


@dataclass(frozen=True)
class Blocks:
    """Two modes take turns, for `first` steps and for `second`. Steps count from 0."""

    first: int
    second: int

    def is_first(self, step: int) -> bool:
        return step % (self.first + self.second) < self.first

    def earlier_alike(self, step: int) -> int:
        """How many steps before this one were of its mode."""
        cycles, place = divmod(step, self.first + self.second)
        if place < self.first:
            return cycles * self.first + place
        return cycles * self.second + place - self.first

    def ends(self, steps: int) -> set[int]:
        """The counts of steps at which a block is complete, and the last."""
        return {n for n in range(1, steps) if self.is_first(n - 1) != self.is_first(n)} | {steps}

    def within(self, steps: int) -> Self:
        """Shortened alike if need be, so that a run of `steps` has both modes."""
        if steps >= (cycle := self.first + self.second):
            return self
        first = max(1, min(steps - 1, round(steps * self.first / cycle)))
        return type(self)(first, max(1, steps - first))
