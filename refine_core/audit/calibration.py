"""How well stated confidence `p` matches correctness `c`, both arrays over responses."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

Array = NDArray[np.float64]
BINS = 10


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    n: int


def auroc(p: Array, c: Array) -> float:
    """The chance that a right answer has the higher confidence, ties half. NaN with one class."""
    right = int(c.sum())
    wrong = len(c) - right
    if not right or not wrong:
        return float("nan")
    ranks = scipy.stats.rankdata(p)
    return float((ranks[c == 1].sum() - right * (right + 1) / 2) / (right * wrong))


def reliability(p: Array, c: Array) -> list[Bin]:
    """The occupied bins among [0, 0.1], (0.1, 0.2], ..., (0.9, 1]."""
    index = np.ceil(np.round(p * BINS, 9)).clip(min=1)
    members = (index == number for number in np.unique(index))
    return [Bin(float(p[m].mean()), float(c[m].mean()), int(m.sum())) for m in members]


def ece(p: Array, c: Array) -> float:
    return sum(b.n * abs(b.accuracy - b.confidence) for b in reliability(p, c)) / len(p)


def ece_upstream(p: Array, c: Array) -> float:
    """ReFIne's authors put a confidence of 0 in no bin, yet count it in the total."""
    binned = p > 0
    return ece(p[binned], c[binned]) * float(binned.mean()) if binned.any() else 0.0
