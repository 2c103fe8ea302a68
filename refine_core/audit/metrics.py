"""The metrics of graded responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refine_core.audit import calibration, intervals
from refine_core.audit.calibration import Array
from refine_core.audit.intervals import Metric, undefined
from refine_core.data.records import Response
from refine_core.grading.grader import Grade, Rules
from refine_core.grading.trace import CITABLE, whole_text

_NO_GOLD = "the problems have no gold answers"
_NO_SCORE = "no response states `Confidence: X/10`"


@dataclass(frozen=True)
class Scored:
    response: Response
    grade: Grade

    @property
    def problem(self) -> str:
        return str(self.response.id)

    @property
    def correct(self) -> bool | None:
        return None if self.grade.verdict == "unscored" else self.grade.verdict == "correct"

    @property
    def characters(self) -> int:
        return len(whole_text(self.response.response, self.response.reasoning))


def measure(rows: Sequence[Scored], rules: Rules = "strict") -> dict[str, Metric]:
    def over(
        read: Callable[[Scored], float | None],
        reason: str = "",
        estimate: Callable[[list[float], list[str]], Metric] = intervals.share,
    ) -> Metric:
        known = [(value, row.problem) for row in rows if (value := read(row)) is not None]
        if not known:
            return undefined(reason)
        return estimate([value for value, _ in known], [problem for _, problem in known])

    def cites(tag: str) -> Metric:
        return over(lambda row: tag in row.grade.citations)

    has_gold = any(row.response.gold is not None for row in rows)
    unscored = "every response is unscored" if has_gold else _NO_GOLD
    return {
        "accuracy": over(lambda row: row.correct, unscored),
        "format_rate": over(lambda row: row.grade.well_formed),
        **{f"reference_rate_{tag}": cites(tag) for tag in CITABLE},
        "confidence_rate": over(lambda row: row.grade.confidence is not None),
        "mean_confidence": over(lambda row: row.grade.confidence, _NO_SCORE, _unit_mean),
        **_calibration(rows, rules, unscored),
        "length_tokens": over(lambda row: row.response.tokens, "no token counts", _length),
        "length_characters": over(lambda row: row.characters, estimate=_length),
        "no_answer_rate": over(lambda row: row.grade.extracted is None),
        "truncated_rate": over(lambda row: row.response.truncated, "no response says how it ended"),
        "unscored_rate": over(
            lambda row: None if row.response.gold is None else row.correct is None, _NO_GOLD
        ),
    }


def stated(rows: Sequence[Scored]) -> tuple[Array, Array, list[str]]:
    """Confidence, correctness and problem of the responses that have a score and a verdict."""
    usable = [row for row in rows if row.grade.confidence is not None and row.correct is not None]
    return (
        np.array([row.grade.confidence for row in usable], dtype=float),
        np.array([row.correct for row in usable], dtype=float),
        [row.problem for row in usable],
    )


def _unit_mean(values: Sequence[float], problems: Sequence[str]) -> Metric:
    return _with_doubt(intervals.mean(values, problems, floor=0.0, cap=1.0), len(set(problems)))


def _with_doubt(metric: Metric, problems: int) -> Metric:
    """Allow for outcomes too rare to have been seen, of which the spread tells nothing.

    Their share may be as large as Wilson's bound on a count of zero, and their value 0 or 1.
    """
    if metric.value is None or metric.low is None or metric.high is None:
        return metric
    value, unseen = metric.value, intervals.wilson(0, problems)[1]
    low, high = value * (1 - unseen), value + (1 - value) * unseen
    return replace(metric, low=min(low, metric.low), high=max(high, metric.high))


def _length(values: Sequence[float], problems: Sequence[str]) -> Metric:
    return intervals.mean(values, problems, floor=0.0)


def _calibration(rows: Sequence[Scored], rules: Rules, unscored: str) -> dict[str, Metric]:
    p, c, problems = stated(rows)
    if not problems:
        reason = unscored if any(row.grade.confidence is not None for row in rows) else _NO_SCORE
        return dict.fromkeys(("auroc", "brier", "brier_constant", "ece"), undefined(reason))
    ece = calibration.ece if rules == "strict" else calibration.ece_upstream
    return {
        "auroc": _auroc(p, c, problems),
        "brier": _unit_mean(((p - c) ** 2).tolist(), problems),
        "brier_constant": _constant_brier(intervals.share(c.tolist(), problems)),
        "ece": _with_doubt(
            intervals.bootstrap(lambda i: ece(p[i], c[i]), problems), len(set(problems))
        ),
    }


def _auroc(p: Array, c: Array, problems: list[str]) -> Metric:
    if c.min() == c.max():
        kind = "right" if c[0] else "wrong"
        return undefined(f"every response with a confidence is {kind}", len(c))
    metric = intervals.bootstrap(lambda i: calibration.auroc(p[i], c[i]), problems)
    fewest = min(len({q for q, x in zip(problems, c, strict=True) if x == k}) for k in (0, 1))
    return _with_doubt(metric, fewest)


def _constant_brier(accuracy: Metric) -> Metric:
    """The best constant confidence is the accuracy a itself, and scores a(1 - a)."""
    assert accuracy.value is not None and accuracy.low is not None and accuracy.high is not None
    value, *ends = (a * (1 - a) for a in (accuracy.value, accuracy.low, accuracy.high))
    high = 0.25 if accuracy.low <= 0.5 <= accuracy.high else max(ends)
    return Metric(value, min(ends), high, accuracy.n)
