"""The calibration reward (after RLCR, arXiv 2507.16806), and the request for a confidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refine_core.config.training import ConfidenceRequest, Online
from refine_core.data.records import Problem
from refine_core.grading.confidence import REQUEST
from refine_core.grading.grader import Grade

CALIBRATION = "calibration"
STATED_RATIO = "confidence/stated_ratio"
# The squared gap is at most 1. So any confidence beats none, and any right answer a wrong one.
_RIGHT, _NO_CONFIDENCE = 2.0, 1.5


@dataclass(frozen=True)
class ConfidenceScore:
    """How a completion's reward is split between its confidence's tokens and the others."""

    reward: float
    """Of the confidence's tokens."""
    other_parts: Mapping[str, float]
    """For the other tokens, these replace the parts that depend on the stated value."""


def earned_by_answer(grade: Grade) -> float:
    return _RIGHT * (grade.verdict == "correct")


def squared_gap(grade: Grade, if_unstated: float = _NO_CONFIDENCE) -> float:
    stated = grade.confidence
    return if_unstated if stated is None else (stated - (grade.verdict == "correct")) ** 2


def calibration_reward(grade: Grade) -> float | None:
    return None if grade.verdict == "unscored" else earned_by_answer(grade) - squared_gap(grade)


def confidence_metrics(grades: Sequence[Grade]) -> dict[str, list[float]]:
    stated = [grade for grade in grades if grade.confidence is not None]
    return {
        "mean_confidence": [g.confidence for g in grades if g.confidence is not None],
        STATED_RATIO: [float(grade.confidence is not None) for grade in grades],
        "confidence/brier": [squared_gap(g) for g in stated if g.verdict != "unscored"],
    }


def as_asked(problem: Problem, how: Online) -> Problem:
    """The problem as training puts it, which is as the audit does."""
    if not (isinstance(how, ConfidenceRequest) and how.ask_confidence):
        return problem
    return replace(problem, question="\n\n".join(filter(None, (problem.question, REQUEST))))
