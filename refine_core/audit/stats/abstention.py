"""When to abstain: the error among the answers that reach a confidence threshold.

`p` is the stated confidence, NaN where there is none, and `c` is the correctness.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from refine_core.audit.stats import intervals
from refine_core.audit.stats.intervals import Array, Index, Weight

THRESHOLDS = tuple(score / 10 for score in range(10, -1, -1))
FAILURE_CHANCE = 0.05


@dataclass(frozen=True)
class Point:
    threshold: float
    coverage: float
    risk: float
    low: float
    high: float
    n: int


def risk_coverage(p: Array, c: Array, problem: Index, weight: Weight = None) -> list[Point]:
    """One point for each tenth of confidence that is stated, from the highest."""
    points = []
    for threshold in np.unique(_tenths(p[~np.isnan(p)]))[::-1].tolist():
        kept = p >= threshold
        risk = intervals.share(1 - c[kept], problem[kept], intervals.among(weight, kept)).metric
        ends = (risk.value or 0.0, risk.low or 0.0, risk.high or 0.0)
        points.append(
            Point(threshold, intervals.average(kept.astype(float), weight), *ends, risk.n)
        )
    return points


def safe_threshold(p: Array, c: Array, problem: Index, max_error: float) -> float | None:
    """The lowest threshold that is shown to hold the error to `max_error` (arXiv 2110.01052).

    Each gets an exact binomial test and an equal part of the chance of failure. One that passes
    hands its part down to the next, which keeps the total. The test needs independent answers, so
    it takes one sample of each problem, drawn by a fixed seed. An unscored one counts as wrong.
    """
    order = np.random.default_rng(0).permutation(len(problem))
    drawn = order[np.unique(problem[order], return_index=True)[1]]
    p, wrong = p[drawn], c[drawn] != 1
    safe, level = None, 0.0
    for threshold in THRESHOLDS:
        kept, level = p >= threshold, level + FAILURE_CHANCE / len(THRESHOLDS)
        if kept.any() and scipy.special.bdtr(wrong[kept].sum(), kept.sum(), max_error) <= level:
            # A threshold that lets no further answer in would only look more generous.
            safe = threshold if (_tenths(p) == threshold).any() else safe
        else:
            level = 0.0
    return safe


def _tenths(p: Array) -> Array:
    """The highest of the thresholds that each confidence reaches."""
    rising = np.array(THRESHOLDS[::-1])
    return np.where(np.isnan(p), np.nan, rising[np.searchsorted(rising, p, side="right") - 1])
