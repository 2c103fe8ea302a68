"""ReFIne's reward: correctness, structure, references and calibration."""

from refine_core.grading.grader import Grade, Rules
from refine_core.grading.scorers import AUTO
from refine_core.grading.trace import CITABLE
from refine_core.rollouts.calibration import ConfidenceScore, squared_gap
from refine_core.rollouts.rewards import Rollouts, Scores

PARTS = ("correctness", "structure", "references", "calibration")
# As if the confidence were one half, less a penalty of 1.
_NO_CONFIDENCE = -0.25
_UPSTREAM_WEIGHTS = dict.fromkeys(PARTS, 0.25)
# The other three parts span less than 1 together, so no wrong answer reaches a right one.
_STRICT_WEIGHTS = _UPSTREAM_WEIGHTS | {"correctness": 1.0}


def reward_parts(grade: Grade, rules: Rules) -> dict[str, float | None]:
    """The strict rules pay for form only in a real attempt: else giving up would earn 0.75."""
    if grade.verdict == "unscored":
        return dict.fromkeys(PARTS)
    correct = float(grade.verdict == "correct")
    paid = float(grade.attempted or rules == "upstream")
    stated = grade.confidence
    return {
        "correctness": correct,
        "structure": paid * grade.well_formed,
        "references": paid * len(grade.citations) / len(CITABLE),
        "calibration": _NO_CONFIDENCE if stated is None else paid * (1 - (stated - correct) ** 2),
    }


def _confidence_score(grade: Grade) -> ConfidenceScore:
    """The other tokens are paid as if the confidence were exact."""
    gap = squared_gap(grade, if_unstated=1 - _NO_CONFIDENCE)
    return ConfidenceScore(-gap, {"calibration": float(grade.attempted)})


class TraceReward:
    def __init__(self, rules: Rules, six_blocks: bool, scorer: str = AUTO) -> None:
        self._rules: Rules = rules
        self._six_blocks, self._scorer = six_blocks, scorer
        weights = _STRICT_WEIGHTS if rules == "strict" else _UPSTREAM_WEIGHTS
        self.weights = weights if six_blocks else {"correctness": 1.0}

    def score(self, rollouts: Rollouts) -> Scores:
        grades = rollouts.grades(self._scorer, self._rules)
        parts = [reward_parts(grade, self._rules) for grade in grades]
        metrics = {}
        if self._six_blocks:
            # Giving up is judged strictly under either rules, since upstream's reward invites it.
            strict = grades if self._rules == "strict" else rollouts.grades(self._scorer)
            metrics["give_up_rate"] = [float(not grade.attempted) for grade in strict]
        metrics["mean_confidence"] = [g.confidence for g in grades if g.confidence is not None]
        is_split = self._six_blocks and self._rules == "strict"
        return Scores(
            [{name: part[name] for name in self.weights} for part in parts],
            metrics,
            [*map(_confidence_score, grades)] if is_split else (),
        )
