"""Estimates with 95% intervals, in which the problem, not the response, is the sampling unit.

`x` is an array over responses, and `problem` numbers the problem of each from 0. The errors are
clustered as in arXiv 2411.00640. A `weight` for each response lets every problem count once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np
import scipy
from numpy.typing import NDArray

Array = NDArray[np.float64]
Index = NDArray[np.intp]
Weight = Array | None
_Z = NormalDist().inv_cdf(0.975)
_FADING_SEEN = (4, 20)
_ENOUGH_BEARERS = 40
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Metric:
    """A value over `n` observations. `reason` says why the value, or its interval, is None."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    reason: str | None = None


@dataclass(frozen=True)
class Estimate:
    """A metric, and what a paired difference needs of it."""

    metric: Metric
    errors: Array = field(default_factory=lambda: np.zeros(0))
    """Each problem's part in the value's error, by its number."""
    problems: int = 0
    reach: float = 0
    """How far one more problem could move the value; 0 if there is no bound."""
    bias: float = 0
    """How much too high the value may be on average."""


def undefined(reason: str, n: int = 0) -> Estimate:
    return Estimate(Metric(None, None, None, n, reason))


def weights(problem: Index) -> Weight:
    """None if all problems have as many responses."""
    sizes = np.bincount(problem)[problem]
    return None if not len(sizes) or sizes.min() == sizes.max() else 1 / sizes


def among(weight: Weight, chosen: Index | NDArray[np.bool_]) -> Weight:
    return None if weight is None else weight[chosen]


def average(x: Array, weight: Weight) -> float:
    return float(np.average(x, weights=weight))


def share(x: Array, problem: Index, weight: Weight = None) -> Estimate:
    """Wilson's interval, at the sample size that the spread between problems is worth."""
    value, errors = average(x, weight), _errors(x, problem, weight)
    sizes = np.bincount(problem, weights=weight)
    count, variance = int(np.count_nonzero(sizes)), float(errors @ errors)
    # Where all problems agree the spread tells nothing, so each counts once.
    size = float(sizes.sum() ** 2 / (sizes @ sizes))
    if variance > 1e-15:
        worth = min(len(x), value * (1 - value) / variance)
        # What repeats add is itself estimated, and from few problems.
        size = max(min(size, worth), worth * (_Z / spread(1, count)) ** 2)
    found = Estimate(Metric(value, *wilson(value, size), len(x)), errors, count, 1 / count)
    # A few slips among the samples say nothing of problems that always go wrong.
    means = np.bincount(problem, weights=x)[sizes > 0] / np.bincount(problem)[sizes > 0]
    return with_doubt(found, count, int((means < 0.5).sum()), int((means > 0.5).sum()))


def wilson(value: float, size: float) -> tuple[float, float]:
    centre = (value + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * (value * (1 - value) / size + _Z**2 / (4 * size**2)) ** 0.5 / (1 + _Z**2 / size)
    return min(value, max(0.0, centre - half)), max(value, min(1.0, centre + half))


def mean(
    x: Array, problem: Index, floor: float = -math.inf, cap: float = math.inf, weight: Weight = None
) -> Estimate:
    """Student's interval on the clustered standard error."""
    value, errors, count = average(x, weight), _errors(x, problem, weight), count_problems(problem)
    reach = (cap - floor) / count if math.isfinite(cap - floor) else 0
    metric = _around(value, len(x), count, float(errors @ errors))
    return Estimate(_within(metric, floor, cap), errors, count, reach)


def mean_with_doubt(x: Array, problem: Index, weight: Weight = None) -> Estimate:
    """Of values from 0 to 1 that often all lie at one end."""
    found = mean(x, problem, 0, 1, weight)
    return with_doubt(found, found.problems, *seen(x, problem))


def contrast(x: Array, problem: Index, floor: float, cap: float, weight: Weight = None) -> Estimate:
    """The mean of values that mostly lie midway between their bounds, as paired outcomes do."""
    found = mean(x, problem, floor, cap, weight)
    variance = _padded_variance(found.errors, found.reach / 2)
    metric = _around(average(x, weight), len(x), found.problems, variance)
    return replace(found, metric=_within(metric, floor, cap))


def unweighted_mean(parts: Sequence[Estimate]) -> Estimate:
    """Of shares on different problems, with the interval that theirs add up to (Zou's MOVER)."""
    ends = np.array([[p.metric.low, p.metric.value, p.metric.high] for p in parts], dtype=float)
    value, count = float(ends[:, 1].mean()), len(parts)
    below, above = (float(np.linalg.norm(ends[:, i] - ends[:, 1])) / count for i in (0, 2))
    errors = np.zeros(max(len(part.errors) for part in parts))
    for part in parts:
        errors[: len(part.errors)] += part.errors / count
    metric = Metric(value, value - below, value + above, sum(part.metric.n for part in parts))
    reach = max(part.reach for part in parts) / count
    return Estimate(metric, errors, sum(part.problems for part in parts), reach)


def difference(a: Estimate, b: Estimate, span: float = math.inf) -> Metric:
    """B minus A. What a problem does to both alike cancels."""
    n, count = min(a.metric.n, b.metric.n), min(a.problems, b.problems)
    if a.metric.value is None or b.metric.value is None:
        reasons = {"A": a.metric, "B": b.metric}
        missing = {side: m.reason for side, m in reasons.items() if m.value is None}
        side, reason = next(iter(missing.items()))
        is_shared = len(missing) == 2 and missing["B"] == reason
        return Metric(None, None, None, n, reason if is_shared else f"in {side}, {reason}")
    errors = np.zeros(max(len(a.errors), len(b.errors)))
    errors[: len(b.errors)] += b.errors
    errors[: len(a.errors)] -= a.errors
    variance = _padded_variance(errors, max(a.reach, b.reach))
    metric = _around(b.metric.value - a.metric.value, n, count, variance)
    if metric.low is None or metric.high is None:
        return metric
    return _within(replace(metric, low=metric.low - b.bias, high=metric.high + a.bias), -span, span)


def differs_from_zero(metric: Metric, problems: int, tests: int) -> bool:
    """Whether a difference is clear as one of so many `tests`, by Bonferroni's correction."""
    if metric.value is None or metric.low is None or metric.high is None:
        return False
    usual, wider = scipy.special.stdtrit(max(1, problems - 1), [0.975, 1 - 0.025 / tests])
    towards_zero = metric.value - metric.low if metric.value > 0 else metric.high - metric.value
    return bool(abs(metric.value) > towards_zero * wider / usual + _ROUNDING)


def with_doubt(found: Estimate, problems: int, seen_low: int, seen_high: int) -> Estimate:
    """Allow for outcomes too rare to have been seen, of which the spread tells nothing.

    Their share may be as large as Wilson's bound on a count of zero, and their value 0 or 1. On
    each side this fades as problems are seen that lean that way.
    """
    metric = found.metric
    if metric.value is None or metric.low is None or metric.high is None:
        return found
    unseen = wilson(0, problems)[1]
    below, above = np.interp([seen_low, seen_high], _FADING_SEEN, [unseen, 0]).tolist()
    low, high = metric.value * (1 - below), metric.value + (1 - metric.value) * above
    wider = replace(metric, low=min(low, metric.low), high=max(high, metric.high))
    return replace(found, metric=wider)


def seen(x: Array, problem: Index) -> tuple[int, int]:
    """The problems with a value below one half, and those with one above."""
    return count_problems(problem[x < 0.5]), count_problems(problem[x > 0.5])


def count_problems(problem: Index) -> int:
    return len(np.unique(problem))


def spread(variance: float, problems: int) -> float:
    """Half of Student's interval, for a sum of squared errors of two or more problems."""
    quantile = float(scipy.special.stdtrit(problems - 1, 0.975))
    return quantile * math.sqrt(variance * problems / (problems - 1))


def _padded_variance(errors: Array, reach: float) -> float:
    """Add one more problem each way, so that ties alone prove no equality.

    They fade as the spread comes to rest on many problems.
    """
    variance = float(errors @ errors)
    bearers = variance**2 / float((errors**4).sum()) if variance > 1e-20 else 0
    return variance + 2 * reach**2 * max(0, 1 - bearers / _ENOUGH_BEARERS)


def _errors(x: Array, problem: Index, weight: Weight) -> Array:
    if weight is None:
        return np.bincount(problem, weights=x - x.mean()) / len(x)
    return np.bincount(problem, weights=weight * (x - average(x, weight))) / float(weight.sum())


def _around(value: float, n: int, problems: int, variance: float) -> Metric:
    if problems < 2:
        return Metric(value, None, None, n, "an interval needs two problems")
    half = spread(variance, problems)
    return Metric(value, value - half, value + half, n)


def _within(metric: Metric, floor: float, cap: float) -> Metric:
    if metric.low is None or metric.high is None:
        return metric
    return replace(metric, low=max(floor, metric.low), high=min(cap, metric.high))
