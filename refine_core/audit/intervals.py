"""Estimates with 95% intervals, in which the problem, not the response, is the sampling unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy
from numpy.typing import NDArray

from refine_core.audit.calibration import Array

Index = NDArray[np.intp]
_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000


@dataclass(frozen=True)
class Metric:
    """A value over `n` responses. `reason` says why the value, or its interval, is None."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    reason: str | None = None


def undefined(reason: str, n: int = 0) -> Metric:
    return Metric(None, None, None, n, reason)


def share(values: Sequence[float], problems: Sequence[str]) -> Metric:
    """Wilson's interval, at the sample size that the spread between problems is worth."""
    x, cluster = np.asarray(values, dtype=float), _clusters(problems)
    value, sizes = float(x.mean()), np.bincount(cluster)
    # Where all responses agree the spread tells nothing, so each problem counts once.
    size = float(len(x) ** 2 / (sizes**2).sum())
    if len(sizes) > 1 and 0 < value < 1:
        variance = _variance_of_mean(x, cluster)
        size = min(len(x), value * (1 - value) / variance) if variance > 1e-15 else size
    low, high = wilson(value, size)
    return Metric(value, low, high, len(x))


def wilson(value: float, size: float) -> tuple[float, float]:
    centre = (value + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * (value * (1 - value) / size + _Z**2 / (4 * size**2)) ** 0.5 / (1 + _Z**2 / size)
    return min(value, max(0.0, centre - half)), max(value, min(1.0, centre + half))


def mean(
    values: Sequence[float], problems: Sequence[str], floor: float = -np.inf, cap: float = np.inf
) -> Metric:
    """Student's interval on the clustered standard error."""
    x, cluster = np.asarray(values, dtype=float), _clusters(problems)
    value, count = float(x.mean()), int(cluster.max()) + 1
    if count < 2:
        return Metric(value, None, None, len(x), "an interval needs two problems")
    error = (_variance_of_mean(x, cluster) * count / (count - 1)) ** 0.5
    half = float(scipy.stats.t.ppf(0.975, count - 1)) * error
    return Metric(value, max(floor, value - half), min(cap, value + half), len(x))


def bootstrap(statistic: Callable[[Index], float], problems: Sequence[str]) -> Metric:
    """Percentiles of `statistic`, a function of response numbers, over resamples of problems."""
    cluster = _clusters(problems)
    rows = np.arange(len(cluster))
    value, count = statistic(rows), int(cluster.max()) + 1
    if count < 2:
        return Metric(value, None, None, len(rows), "an interval needs two problems")
    rng = np.random.default_rng(0)
    draws = [
        statistic(
            rows.repeat(np.bincount(rng.integers(count, size=count), minlength=count)[cluster])
        )
        for _ in range(_RESAMPLES)
    ]
    low, high = np.nanpercentile(draws, [2.5, 97.5])
    return Metric(value, min(value, float(low)), max(value, float(high)), len(rows))


def _clusters(problems: Sequence[str]) -> Index:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(problem, len(numbers)) for problem in problems])


def _variance_of_mean(x: Array, cluster: Index) -> float:
    return float((np.bincount(cluster, weights=x - x.mean()) ** 2).sum() / len(x) ** 2)
