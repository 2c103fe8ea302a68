"""The part of `python -m eval.coverage` in which a calibrator and the test of prompts are fitted.

A population of answers is the truth. Each repeat fits a calibrator on some of them and audits
others, with Refine's own code. The true error of the certified rule is then counted on them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from refine_core.audit.abstaining.calibrator import Calibrator, Features, features, token_features
from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.audit.stats import abstention, calibration
from refine_core.audit.stats.intervals import Array, Index
from refine_core.generation.generator import Prompt

MAX_ERROR = 0.1
SKILLS = (-1.5, 0.5, 3.0)
"""The mean log-odds of a right answer."""
FITS = {"10 rows": (10, 0.0), "200 rows": (200, 0.0), "200 easier rows": (200, 2.0)}
"""How many rows a calibrator gets, and how much more often than they look these are right."""
_MEASURES = {"auroc": calibration.auroc, "brier": calibration.brier, "ece": calibration.ece}
_SIZE = 4000


@dataclass(frozen=True)
class Population:
    prompts: Sequence[Prompt]
    rows: Sequence[Features]
    correct: Array

    @classmethod
    def of(cls, skill: float, lift: float, rng: np.random.Generator) -> Self:
        """Long prompts are the easy ones, so declining unfamiliar prompts costs right answers."""
        odds = rng.normal(skill, 3, _SIZE)
        correct = rng.random(_SIZE) < scipy.special.expit(odds + lift)
        prompts, rows = [], []
        for own, is_right in zip(odds.tolist(), correct.tolist(), strict=True):
            ranks = rng.zipf(1.5, size=2 + rng.poisson(np.logaddexp(0, own)))
            words = (
                str(rank).translate(str.maketrans("0123456789", "abcdefghij")) for rank in ranks
            )
            prompts.append([{"role": "user", "content": " ".join(words)}])
            seen = own + is_right + rng.normal(0, 1, 2)
            stated = round(float(scipy.special.expit(seen[0] / 3 + 1)), 1)
            tokens = [("7", -float(np.logaddexp(0, -seen[1]))), ("so", -rng.exponential(0.1))]
            rows.append(features(stated, False, token_features(tokens)))
        return cls(prompts, rows, correct.astype(float))

    def calibrator(self, drawn: Index) -> Calibrator:
        return Calibrator.fit([self.rows[i] for i in drawn], [*(self.correct[drawn] == 1)])

    def risk(self, p: Array, threshold: float, familiarity: Familiarity) -> float:
        reached = np.flatnonzero(p >= threshold).tolist()
        given = [i for i in reached if not familiarity.excess(self.prompts[i])]
        return float(1 - self.correct[given].mean()) if given else 0.0


def simulate(
    skill: float, fit: str, problems: int, repeats: int, seed: int = 0
) -> dict[str, float]:
    """The share of repeats in which each claim holds."""
    rng = np.random.default_rng([seed, SKILLS.index(skill), [*FITS].index(fit)])
    count, lift = FITS[fit]
    audited, training = Population.of(skill, 0, rng), Population.of(skill, lift, rng)
    thresholds, problem = abstention.calibrated_thresholds(MAX_ERROR), np.arange(problems)
    held: dict[str, list[bool]] = {}
    for _ in range(repeats):
        calibrator = training.calibrator(rng.integers(_SIZE, size=count))
        p, drawn = (
            np.array([*map(calibrator.confidence, audited.rows)]),
            rng.integers(_SIZE, size=problems),
        )
        familiarity, familiar = Familiarity.fit([audited.prompts[i] for i in drawn])
        given, c = np.where(familiar, p[drawn], np.nan), audited.correct[drawn]
        found = abstention.safe_threshold(given, c, problem, MAX_ERROR, thresholds)
        # What one would choose by the audit's error alone, with no test.
        untested = [
            t for t in thresholds if (kept := given >= t).any() and 1 - c[kept].mean() <= MAX_ERROR
        ]
        claims = {
            "guarantee": found is None or audited.risk(p, found, familiarity) <= MAX_ERROR,
            "a threshold is found": found is not None,
            "an untested one holds": not untested
            or audited.risk(p, untested[-1], familiarity) <= MAX_ERROR,
        }
        for name, measure in _MEASURES.items():
            truth = measure(p, audited.correct, np.arange(_SIZE)).metric.value
            metric = measure(p[drawn], c, problem).metric
            assert truth is not None and metric.low is not None and metric.high is not None
            claims[f"calibrated_{name}"] = metric.low <= truth <= metric.high
        for name, holds in claims.items():
            held.setdefault(name, []).append(holds)
    return {name: float(np.mean(values)) for name, values in held.items()}
