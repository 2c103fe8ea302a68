"""ReFIne's reward: the mean of correctness, structure, references and calibration."""

from refine_core.grading.grader import Grade, Rules
from refine_core.grading.scorers import AUTO
from refine_core.grading.trace import CITABLE
from refine_core.rollouts.rewards import Rollouts, Scores

PARTS = ("correctness", "structure", "references", "calibration")
# As if the confidence were one half, less a penalty of 1.
_NO_CONFIDENCE = -0.25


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


class TraceReward:
    def __init__(self, rules: Rules, six_blocks: bool, scorer: str = AUTO) -> None:
        self._rules: Rules = rules
        self._six_blocks, self._scorer = six_blocks, scorer
        self.weights = dict.fromkeys(PARTS, 0.25) if six_blocks else {"correctness": 1.0}

    def score(self, rollouts: Rollouts) -> Scores:
        grades = rollouts.grades(self._scorer, self._rules)
        parts = [reward_parts(grade, self._rules) for grade in grades]
        metrics = {}
        if self._six_blocks:
            # Giving up is judged strictly under either rules, since upstream's reward invites it.
            strict = grades if self._rules == "strict" else rollouts.grades(self._scorer)
            metrics["give_up_rate"] = [float(not grade.attempted) for grade in strict]
        metrics["mean_confidence"] = [g.confidence for g in grades if g.confidence is not None]
        return Scores([{name: part[name] for name in self.weights} for part in parts], metrics)
