"""A calibrated confidence: logistic regression on the stated one and on token probabilities.

Shapes: N = responses, F = features.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import scipy

from refine_core.audit.stats.intervals import Array
from refine_core.generation.generator import TokenLogprobs
from refine_core.grading.confidence import confidence_place

Features = dict[str, float]
FEWEST_ROWS = 10
# What each weight is pulled toward. It decides where the rows do not, as if none was cut off.
_PRIOR = {
    "stated": 0.25,
    "unstated": 0.0,
    "truncated": -3.0,
    "digits": -0.5,
    "all_tokens": -0.25,
    "mean_token": -0.25,
    "worst_token": -0.25,
}
_INTERCEPT_DEVIATION = 5.0
_SUREST_STATED = 0.95
# Less surprisal than this, in nats, is within the rounding of bf16 and of another engine.
_LEAST_SURPRISAL = 0.01


def token_features(logprobs: TokenLogprobs | None) -> Features:
    """Logarithms of surprisal, so that a long reply and a short one are on one scale."""
    if not (logprobs := _of_answer(logprobs or [])):
        return {}
    every = [max(0.0, -logprob) for _, logprob in logprobs]
    digits = (
        x for x, (text, _) in zip(every, logprobs, strict=True) if any(map(str.isdigit, text))
    )
    sums = {"digits": sum(digits), "all_tokens": sum(every), "worst_token": max(every)}
    found = {name: math.log(x + _LEAST_SURPRISAL) for name, x in sums.items()}
    return found | {"mean_token": found["all_tokens"] - math.log(len(every))}


def _of_answer(logprobs: TokenLogprobs) -> TokenLogprobs:
    """Without what it says of itself. To waver between 9/10 and 10/10 is no doubt of the answer."""
    text = "".join(token for token, _ in logprobs)
    if (start := text.rfind("<self_assessment>")) >= 0:
        left_out = range(start, len(text))
    else:
        left_out = place.whole if (place := confidence_place(text)) else range(0)
    ends = accumulate(len(token) for token, _ in logprobs)
    return [each for each, end in zip(logprobs, ends, strict=True) if end - 1 not in left_out]


def features(stated: float | None, truncated: bool, of_tokens: Features) -> Features:
    held = 0.5 if stated is None else min(max(stated, 1 - _SUREST_STATED), _SUREST_STATED)
    own = {"stated": math.log(held / (1 - held)), "unstated": float(stated is None)}
    return own | {"truncated": float(truncated)} | of_tokens


@dataclass(frozen=True)
class Calibrator:
    intercept: float
    weights: Features
    means: Features
    """Of the rows that it was fitted on. A feature that a response lacks is taken at its mean."""
    rows: int

    @classmethod
    def fit(cls, rows: Sequence[Features], correct: Sequence[bool]) -> Self:
        """The likeliest weights under a normal prior, which are finite on any rows."""
        names = [name for name in _PRIOR if any(name in row for row in rows)]
        x_NF = np.array([[row.get(name, np.nan) for name in names] for row in rows])
        means_F = np.nanmean(x_NF, axis=0)
        x_NF = np.column_stack([np.nan_to_num(x_NF - means_F), np.ones(len(rows))])
        y_N, prior_F = np.array(correct, dtype=float), np.array([*map(_PRIOR.get, names), 0.0])
        precision_F = np.array([1.0] * len(names) + [_INTERCEPT_DEVIATION**-2])

        def loss(w_F: Array) -> tuple[float, Array]:
            z_N, pull_F = x_NF @ w_F, precision_F * (w_F - prior_F)
            value = (np.logaddexp(0, z_N) - y_N * z_N).sum() + pull_F @ (w_F - prior_F) / 2
            return value, x_NF.T @ (scipy.special.expit(z_N) - y_N) + pull_F

        *weights, intercept = scipy.optimize.minimize(loss, prior_F, jac=True).x.tolist()
        named = (dict(zip(names, values, strict=True)) for values in (weights, means_F.tolist()))
        return cls(intercept, next(named), next(named), len(rows))

    def confidence(self, row: Features) -> float:
        """The chance that the answer is right."""
        terms = (
            w * (row[name] - self.means[name]) for name, w in self.weights.items() if name in row
        )
        return float(scipy.special.expit(self.intercept + sum(terms)))
