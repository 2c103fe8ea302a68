"""How often the audit's intervals and its abstention guarantee hold, where the truth is known.

    python -m eval.coverage [--repeats 2000] [--problems 200]

A simulated model meets problems of a few hundred kinds. A kind fixes the chance of a right answer
and a lean in the stated confidence, so samples of one problem are alike, and the true value of
each metric is a finite sum.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import scipy
import typer

from eval import fitted_guarantee
from refine_core.audit.stats import abstention, calibration, intervals
from refine_core.audit.stats.intervals import Array, Index

# Shapes: K = kinds of problem, C = wrong and right, S = the scores from 0 to 10.
P_S = np.arange(11) / 10
# The stated log-odds: the weight of the true ones, a shift, and how far a right answer lifts them.
STYLES = {"modest": (0.7, 0.0, 0.5), "overconfident": (0.3, 1.5, 0.3), "sharp": (1.0, 0.0, 2.0)}
ACCURACIES = (0.2, 0.35, 0.5, 0.65, 0.8)


@dataclass(frozen=True)
class World:
    chance_KCS: Array

    @classmethod
    def of(cls, accuracy: float, style: str) -> Self:
        """Two samples of one problem agree in correctness with a correlation of one third."""
        weight, shift, lift = STYLES[style]
        right = scipy.stats.beta.ppf((np.arange(60) + 0.5) / 60, 2 * accuracy, 2 - 2 * accuracy)
        right_K, lean_K = np.array([*product(right.clip(1e-6, 1 - 1e-6), (-0.8, 0, 0.8))]).T
        centre_K = weight * scipy.special.logit(right_K) + shift + lean_K
        centre_KC = centre_K[:, None] + np.array([-lift, lift]) / 2
        edges = scipy.special.logit(np.array([0, *(P_S[:-1] + 0.05), 1]))
        score_KCS = np.diff(scipy.stats.norm.cdf(edges, centre_KC[..., None], 0.7))
        return cls(np.stack([1 - right_K, right_K], axis=1)[..., None] * score_KCS)

    def calibrated(self) -> Self:
        """The same scores, each right exactly as often as it says."""
        chance_K1S = self.chance_KCS.sum(axis=1, keepdims=True)
        return type(self)(chance_K1S * np.stack([1 - P_S, P_S]))

    def truth(self) -> dict[str, float]:
        wrong_S, right_S = self.chance_KCS.mean(axis=0)
        gaps_S = right_S - P_S * (wrong_S + right_S)
        ordered = right_S @ (wrong_S.cumsum() - wrong_S / 2)
        return {
            "accuracy": right_S.sum(),
            "auroc": ordered / (right_S.sum() * wrong_S.sum()),
            "brier": right_S @ (1 - P_S) ** 2 + wrong_S @ P_S**2,
            "ece": abs(gaps_S[:2].sum()) + abs(gaps_S[2:]).sum(),
        }

    def risk(self, threshold: float) -> float:
        wrong, right = self.chance_KCS.mean(axis=0)[:, threshold <= P_S].sum(axis=1)
        return float(wrong / (wrong + right))

    def draw(
        self, kinds: Index, samples: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Index]:
        """Confidence, correctness and problem of each response."""
        problem = np.arange(len(kinds)).repeat(samples)
        totals = self.chance_KCS.reshape(len(self.chance_KCS), -1).cumsum(axis=1)[kinds[problem]]
        right, score = divmod((totals[:, :-1] < rng.random((len(problem), 1))).sum(axis=1), 11)
        return P_S[score], right.astype(float), problem


def estimates(p: Array, c: Array, problem: Index) -> dict[str, intervals.Estimate]:
    return {
        "accuracy": intervals.share(c, problem),
        "auroc": calibration.auroc(p, c, problem),
        "brier": calibration.brier(p, c, problem),
        "ece": calibration.ece(p, c, problem),
    }


def simulate(
    accuracy: float, style: str, samples: int, problems: int, repeats: int, seed: int = 0
) -> dict[str, float]:
    """The share of repeats in which each claim holds.

    Differences are against a slightly better model on the same problems. The error to stay under
    is just below the true one of the middle threshold, which is the easiest to accept by mistake.
    """
    world, better = World.of(accuracy, style), World.of(accuracy + 0.03, style)
    truth, other_truth = world.truth(), better.truth()
    max_error = world.risk(0.5) - 1e-6
    rng = np.random.default_rng([seed, round(100 * accuracy), [*STYLES].index(style), samples])
    held: dict[str, list[bool]] = {}
    for _ in range(repeats):
        kinds = rng.integers(len(world.chance_KCS), size=problems)
        drawn = world.draw(kinds, samples, rng)
        found, other = estimates(*drawn), estimates(*better.draw(kinds, samples, rng))
        claims = {name: _covers(found[name].metric, value) for name, value in truth.items()}
        for name, value in truth.items():
            gap = intervals.difference(found[name], other[name])
            claims[f"{name} difference"] = _covers(gap, other_truth[name] - value)
        threshold = abstention.safe_threshold(*drawn, max_error)
        claims["guarantee"] = threshold is None or world.risk(threshold) <= max_error
        claims["a threshold is found"] = threshold is not None
        for name, holds in claims.items():
            held.setdefault(name, []).append(holds)
    return {name: float(np.mean(values)) for name, values in held.items()}


def ece_when_calibrated(problems: int, repeats: int) -> tuple[float, float]:
    """The mean ECE of a model whose true one is 0, and how often the interval reaches 0."""
    world, rng = World.of(0.5, "modest").calibrated(), np.random.default_rng(0)
    draws = (rng.integers(len(world.chance_KCS), size=problems) for _ in range(repeats))
    found = [calibration.ece(*world.draw(kinds, 1, rng)).metric for kinds in draws]
    return float(np.mean([m.value or 0 for m in found])), float(np.mean([not m.low for m in found]))


def _covers(metric: intervals.Metric, value: float) -> bool:
    return metric.low is not None and metric.high is not None and metric.low <= value <= metric.high


def _show(title: str, results: list[dict[str, float]]) -> None:
    print(f"{title}: the lowest and highest of {len(results)} models")
    for name in results[0]:
        shares = [result[name] for result in results]
        print(f"  {name:22} {min(shares):.4f} {max(shares):.4f}", flush=True)


def main(repeats: int = 2000, problems: int = 200, seed: int = 0) -> None:
    for samples in (1, 10):
        cases = [*product(ACCURACIES, STYLES)]
        results = [simulate(*case, samples, problems, repeats, seed) for case in cases]
        _show(f"{samples} of each problem", results)
    for fit in fitted_guarantee.FITS:
        cases = [(skill, fit) for skill in fitted_guarantee.SKILLS]
        results = [fitted_guarantee.simulate(*case, problems, repeats // 2, seed) for case in cases]
        _show(f"A calibrator that is fitted on {fit}", results)
    print("ECE of a calibrated model: problems, mean, intervals that reach 0")
    for count in (30, 200, 1000, 10_000):
        print("  {:6} {:.3f} {:.3f}".format(count, *ece_when_calibrated(count, repeats)))


if __name__ == "__main__":
    typer.run(main)
