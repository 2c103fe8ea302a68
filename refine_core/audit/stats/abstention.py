"""When to abstain: the error among the answers that reach a confidence threshold.

`p` is the confidence, NaN where an answer is never given, and `c` is the correctness.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from refine_core.audit.stats import intervals
from refine_core.audit.stats.intervals import Array, Index, Weight

Thresholds = Sequence[float]
"""From the highest. They are fixed before any answer is seen."""
STATED: Thresholds = tuple(score / 10 for score in range(10, -1, -1))
FAILURE_CHANCE = 0.05
# An answer's own chance of being wrong, as a multiple of the error that the mean must stay under.
_DOUBTS = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5)
_LARGER_ERRORS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
_MOST_TIMES = 64


@dataclass(frozen=True)
class Point:
    threshold: float
    coverage: float
    risk: float
    low: float
    high: float
    n: int


def calibrated_thresholds(max_error: float) -> Thresholds:
    """A calibrated confidence says in advance where the lowest safe threshold can lie."""
    return sorted({max(0.0, round(1 - x * max_error, 6)) for x in _DOUBTS}, reverse=True)


def risk_coverage(
    p: Array, c: Array, problem: Index, weight: Weight = None, thresholds: Thresholds = STATED
) -> list[Point]:
    """One point for each threshold that lets further answers in, from the highest."""
    points = []
    for threshold in _reached(p, sorted({*thresholds, *STATED}, reverse=True)):
        kept = p >= threshold
        risk = intervals.share(1 - c[kept], problem[kept], intervals.among(weight, kept)).metric
        ends = (risk.value or 0.0, risk.low or 0.0, risk.high or 0.0)
        points.append(
            Point(threshold, intervals.average(kept.astype(float), weight), *ends, risk.n)
        )
    return points


def safe_threshold(
    p: Array, c: Array, problem: Index, max_error: float, thresholds: Thresholds = STATED
) -> float | None:
    """The lowest threshold that is shown to hold the error to `max_error` (arXiv 2110.01052).

    Each gets an exact binomial test and an equal part of the chance of failure. One that passes
    hands its part down to the next, which keeps the total. The test needs independent answers, so
    it takes one sample of each problem, drawn by a fixed seed. An unscored one counts as wrong.
    """
    order = np.random.default_rng(0).permutation(len(problem))
    drawn = order[np.unique(problem[order], return_index=True)[1]]
    p, wrong = p[drawn], c[drawn] != 1
    safe, level, reached = None, 0.0, _reached(p, thresholds)
    for threshold in thresholds:
        kept, level = p >= threshold, level + FAILURE_CHANCE / len(thresholds)
        if kept.any() and scipy.special.bdtr(wrong[kept].sum(), kept.sum(), max_error) <= level:
            # A threshold that lets no further answer in would only look more generous.
            safe = threshold if threshold in reached else safe
        else:
            level = 0.0
    return safe


def problems_needed(p: Array, c: Array, problem: Index, max_error: float) -> int | None:
    """About how many problems would certify a calibrated threshold, if they went as these did."""
    count, thresholds = intervals.count_problems(problem), calibrated_thresholds(max_error)
    kept = np.array([p >= threshold for threshold in thresholds])
    answers, mistakes = kept.mean(axis=1), (kept & (c != 1)).mean(axis=1)
    for size in np.geomspace(count, _MOST_TIMES * max(count, 100), 50)[1:]:
        wrong, given = np.round(size * mistakes), np.round(size * answers).astype(int)
        if (scipy.special.bdtr(wrong, given, max_error) <= FAILURE_CHANCE / len(thresholds)).any():
            return math.ceil(float(size) / 10) * 10
    return None


def error_within_reach(p: Array, c: Array, problem: Index, max_error: float) -> float | None:
    """The lowest of some round errors above `max_error` that these answers would certify."""
    for error in (error for error in _LARGER_ERRORS if error > max_error):
        if safe_threshold(p, c, problem, error, calibrated_thresholds(error)) is not None:
            return error
    return None


def _reached(p: Array, thresholds: Thresholds) -> list[float]:
    """Those that are the highest that some confidence reaches."""
    counts = [0, *(int((p >= threshold).sum()) for threshold in thresholds)]
    return [threshold for i, threshold in enumerate(thresholds) if counts[i + 1] > counts[i]]
