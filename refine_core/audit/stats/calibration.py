"""How well stated confidence `p` matches correctness `c`, both arrays over responses."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import NDArray

from refine_core.audit.stats import intervals
from refine_core.audit.stats.intervals import (
    Array,
    Estimate,
    Index,
    Metric,
    Weight,
    among,
    average,
    count_problems,
)

BINS = 10


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    n: int


def reliability(p: Array, c: Array, weight: Weight = None) -> list[Bin]:
    bins = ((m, among(weight, m)) for m in _bins(p))
    return [Bin(average(p[m], own), average(c[m], own), len(m)) for m, own in bins]


def brier(p: Array, c: Array, problem: Index, weight: Weight = None) -> Estimate:
    found = intervals.mean((p - c) ** 2, problem, 0, 1, weight)
    return intervals.with_doubt(found, found.problems, *intervals.seen(abs(p - c), problem))


def constant_brier(c: Array, problem: Index, weight: Weight = None) -> Estimate:
    """The best constant confidence is the accuracy a itself, and scores a(1 - a)."""
    found = intervals.share(c, problem, weight)
    a, low, high = average(c, weight), found.metric.low or 0, found.metric.high or 0
    ends = [end * (1 - end) for end in (low, high)]
    metric = Metric(a * (1 - a), min(ends), 0.25 if low <= 0.5 <= high else max(ends), len(c))
    return replace(found, metric=metric, errors=(1 - 2 * a) * found.errors)


def auroc(p: Array, c: Array, problem: Index, weight: Weight = None) -> Estimate:
    """The chance that a right answer has the higher confidence, ties half.

    The error is DeLong's, summed within problems, and the interval is even on the logit scale.
    """
    right, wrong = c == 1, c == 0
    if right.all() or wrong.all():
        kind = "right" if c[0] else "wrong"
        return intervals.undefined(f"every response with a confidence is {kind}", len(c))
    # For each response, the share of the other class that it is in the right order with.
    ordered, w = np.empty(len(c)), np.ones(len(c)) if weight is None else weight
    ordered[right] = _above(p[right], p[wrong], w[wrong])
    ordered[wrong] = 1 - _above(p[wrong], p[right], w[right])
    value = average(ordered[right], among(weight, right))
    parts = w * (ordered - value) / np.where(right, w[right].sum(), w[wrong].sum())
    errors, count = np.bincount(problem, weights=parts).astype(float), count_problems(problem)
    if count < 2:
        return Estimate(Metric(value, None, None, len(c), "an interval needs two problems"))
    low = high = value
    if 0 < value < 1:
        half = intervals.spread(float(errors @ errors), count) / (value * (1 - value))
        low, high = scipy.special.expit(scipy.special.logit(value) + np.array([-half, half]))

    def fewest(among: NDArray[np.bool_]) -> int:
        return min(count_problems(problem[members & among]) for members in (right, wrong))

    rarer, varies = fewest(right | wrong), p.min() < p.max()
    metric = Metric(value, min(value, float(low)), max(value, float(high)), len(c))
    seen = (fewest(ordered < 1), fewest(ordered > 0)) if varies else (0, 0)
    return intervals.with_doubt(Estimate(metric, errors, count, 1 / rarer), rarer, *seen)


def ece(
    p: Array,
    c: Array,
    problem: Index,
    weight: Weight = None,
    skip_zero: bool = False,
    unknown: float = 0,
) -> Estimate:
    """With each bin's sign held fixed, ECE is a mean. Noise in a bin can only add to it.

    So the lower bound also takes off that bias, at the smallest gap that each bin may have.
    With `skip_zero`, a confidence of 0 is in no bin yet in the total, as ReFIne's authors have it.
    A response that lacks `p` or `c` adds `unknown` to its bin's gap, which bounds it at 1 or -1.
    """
    known, w = ~np.isnan(p + c), np.ones(len(c)) if weight is None else weight
    signed, bias = np.where(known, 0.0, unknown), 0.0
    for members in _bins(p):
        members = members[known[members] & (p[members] > 0 if skip_zero else True)]
        if len(members):
            gaps, own = c[members] - p[members], w[members]
            total, centred = float((own * gaps).sum()), own * (gaps - average(gaps, own))
            signed[members] = gaps if total >= 0 else -gaps
            # The noise that a calibrated bin would have, or more if samples are alike.
            noise = max(
                float((own**2 * p[members] * (1 - p[members])).sum()),
                float((np.bincount(problem[members], weights=centred) ** 2).sum()),
            )
            bias += _folding_bias(abs(total), math.sqrt(noise)) / float(w.sum())
    found = intervals.mean(signed, problem, 0, 1, weight)
    metric = replace(found.metric, value=max(0.0, average(signed, weight)))
    if metric.low is not None:
        metric = replace(metric, low=max(0.0, metric.low - bias))
    found, misses = replace(found, metric=metric, bias=bias), np.where(known, abs(p - c), unknown)
    return intervals.with_doubt(found, found.problems, *intervals.seen(misses, problem))


def _folding_bias(gap: float, deviation: float) -> float:
    """E|g + noise| - g, for normal noise and a g that is two deviations below the seen gap."""
    if not deviation:
        return 0.0
    u = max(0.0, gap / deviation - 2)
    density = math.exp(-(u**2) / 2) / math.sqrt(2 * math.pi)
    return deviation * (2 * density - u * math.erfc(u / math.sqrt(2)))


def _bins(p: Array) -> list[Index]:
    """The members of the occupied bins among [0, 0.1], (0.1, 0.2], ..., (0.9, 1]."""
    index = np.ceil(np.round(p * BINS, 9)).clip(min=1)
    return [np.flatnonzero(index == number) for number in np.unique(index)]


def _above(own: Array, others: Array, weight: Array) -> Array:
    order = np.argsort(others)
    below = np.concatenate([[0], np.cumsum(weight[order])])
    left, right = (np.searchsorted(others[order], own, side) for side in ("left", "right"))
    shares: Array = (below[left] + below[right]) / (2 * below[-1])
    return shares
