"""A metric over the whole evaluation set, with each missing value at its lowest or its highest.

A value is missing if a response is unscored, states no confidence, or could not be judged or
probed, and if a bad row was skipped. Gates are decided on these extremes.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import BUILT_IN, Catalog
from refine_core.audit.metrics.compute import (
    CALIBRATED,
    CALIBRATION,
    Measurements,
    array,
    elections,
    estimate,
    is_of_problems,
    kind_of,
)
from refine_core.audit.scored import Scored
from refine_core.audit.stats import abstention, calibration, classes, intervals, voting
from refine_core.audit.stats.intervals import Array, Estimate, Index, Metric

Mask = NDArray[np.bool_]


class Extremes(NamedTuple):
    lowest: Estimate
    highest: Estimate
    missing: int


@dataclass(frozen=True)
class Range:
    """What a gate is decided on. `cause` says why it may be wider than the reported interval."""

    low: float
    high: float
    cause: str

    @classmethod
    def of(cls, found: Extremes, skipped: int = 0) -> Self:
        low, high = found.lowest.metric.low, found.highest.metric.high
        causes = [f"{found.missing} responses have no value for it"] * bool(found.missing)
        causes += [f"{skipped} bad rows were skipped"] * bool(skipped)
        cause = " and ".join(causes) or "repeats of a question are one problem"
        return cls(-math.inf if low is None else low, math.inf if high is None else high, cause)


@dataclass(frozen=True)
class WholeSet:
    measured: Measurements
    absent: int = 0
    """Problems that have no response at all."""

    def range(self, name: str) -> Range | None:
        found = self.extremes(name)
        return found and Range.of(found, self.absent)

    def extremes(self, name: str) -> Extremes | None:
        """None if the metric is not one of responses."""
        measured = self.measured
        if name in CALIBRATION + CALIBRATED:
            p = measured.calibrated if name in CALIBRATED else measured.p
            lacking = np.isnan(measured.c if name == "brier_constant" else p + measured.c)
            low, high = (self._calibration(name, p, is_high) for is_high in (False, True))
            return Extremes(low, high, int(lacking.sum()))
        if name == "macro_f1":
            return self._macro_f1() if measured.classes else None
        if name in measured.known.set_means:
            return self._set_mean(name)
        if (x := measured.columns.get(name)) is None:
            return None
        if name == "safe_coverage":
            return self._safe_coverage(x)
        if is_of_problems(name):
            return self._of_problems(name)
        lacking = np.isnan(x)
        if measured.known.is_score(name):
            lacking &= np.array([name in row.unmeasured for row in measured.rows])
        elif name in catalog.OF_SCORERS:
            # `auto` takes an array of two numbers for an interval.
            is_json = [(row.response.gold or "").startswith("[") for row in measured.rows]
            lacking &= np.isnan(measured.c) | np.array(is_json)
        return extremes_of(name, x, lacking, measured.problem, self.absent, measured.known)

    def _calibration(self, name: str, p: Array, is_high: bool) -> Estimate:
        measured = self.measured
        skip_zero = name == "ece" and measured.rules == "upstream"
        name = name.removeprefix("calibrated_")
        problem, weight = _with_absent(measured.problem, self.absent)
        p, c = (np.append(x, np.full(self.absent, np.nan)) for x in (p, measured.c))
        if name == "ece":
            return calibration.ece(p, c, problem, weight, skip_zero, 1 if is_high else -1)
        if name == "brier":
            c = np.where(np.isnan(c), (p < 0.5) == is_high, c)
            p = np.where(np.isnan(p), abs(is_high - c), p)
            return calibration.brier(p, c, problem, weight)
        if name == "brier_constant":
            lopsided = np.where(np.isnan(c), np.nansum(weight * (c - 0.5)) > 0, c)
            return calibration.constant_brier(
                _evened(c, weight) if is_high else lopsided, problem, weight
            )
        # The most pairs are out of order, or in it, if the unknown verdicts even out the classes.
        unknown, c = np.isnan(p + c), _evened(c, weight)
        return calibration.auroc(np.where(unknown, 3.0 * (c == is_high) - 1, p), c, problem, weight)

    def _macro_f1(self) -> Extremes:
        measured, found = self.measured, self.measured.macro_f1()
        assert measured.classes
        known, (_, weight) = measured.classes.gold >= 0, _with_absent(measured.problem, 0)
        gold, given = measured.classes.gold[known], measured.classes.given[known]
        missing = weight[~known].sum() + self.absent
        reach = classes.largest_step(gold, given, weight[known]) * missing
        # Each missing problem may also be the only one of a label, with an F1 of 0 or 1.
        kept = (seen := len(np.unique(gold))) / (seen + math.ceil(missing - 1e-9))
        low, high = (
            _shifted(found, -reach * kept, kept),
            _shifted(found, reach * kept + 1 - kept, kept),
        )
        return Extremes(low, high, int((~known).sum()))

    def _set_mean(self, name: str) -> Extremes | None:
        """All the absent problems may be the smallest set's."""
        if (found := self.measured.estimates().get(name)) is None:
            return None
        reach = found.reach * self.absent
        return Extremes(_shifted(found, -reach), _shifted(found, reach), 0)

    def _safe_coverage(self, reached: Array) -> Extremes:
        """An absent problem may be a confident mistake, which costs the threshold."""
        measured, none = self.measured, np.zeros(len(reached), bool)
        problem, _ = _with_absent(measured.problem, self.absent)
        new = np.append(measured.is_new, np.ones(self.absent, bool))
        p = np.append(measured.certified, np.ones(self.absent))[new]
        c = np.append(measured.c, np.zeros(self.absent))[new]
        threshold = abstention.safe_threshold(
            p, c, problem[new], measured.max_error, measured.thresholds
        )
        least = math.inf if threshold is None else threshold
        fewest = np.where(measured.is_new, measured.certified >= least, np.nan)
        low, high = (
            extremes_of("safe_coverage", x, none, measured.problem, self.absent)
            for x in (fewest, reached)
        )
        return Extremes(low.lowest, high.highest, 0)

    def _of_problems(self, name: str) -> Extremes:
        measured = self.measured
        problems = [[measured.rows[place] for place in places] for places in measured.samples]
        ends = [
            array(_outcome(name, rows, is_high) for rows in problems) for is_high in (False, True)
        ]
        none, number = np.zeros(len(problems), bool), np.arange(len(problems))
        low, high = (extremes_of(name, x, none, number, self.absent) for x in ends)
        unsure = (len(rows) for rows, a, b in zip(problems, *ends, strict=True) if a != b)
        return Extremes(low.lowest, high.highest, sum(unsure))


def extremes_of(
    name: str, x: Array, lacking: Mask, problem: Index, absent: int = 0, known: Catalog = BUILT_IN
) -> Extremes:
    """Of a mean. Where only some problems are probed, so would as many of the absent ones be."""
    counted = intervals.count_problems(problem[lacking | ~np.isnan(x)])
    absent = math.ceil(absent * counted / intervals.count_problems(problem))
    kind, (problem, weight) = kind_of(name, x, known), _with_absent(problem, absent)

    def with_all_at(end: float) -> Estimate:
        if math.isinf(end) and (absent or lacking.any()):
            return Estimate(Metric(end, end, end, len(x)))
        filled = np.append(np.where(lacking, end, x), np.full(absent, end))
        return estimate(name, filled, problem, "it was not measured", weight, kind, known)

    floor, cap = catalog.RANGES[kind]
    return Extremes(with_all_at(floor), with_all_at(cap), int(lacking.sum()))


def range_of_difference(a: Extremes, b: Extremes, span: float, unpaired: int) -> Range:
    def end(of_a: Estimate, of_b: Estimate) -> Estimate:
        is_open = any(math.isinf(each.metric.value or 0) for each in (of_a, of_b))
        return (
            intervals.undefined("") if is_open else Estimate(intervals.difference(of_a, of_b, span))
        )

    found = Range.of(
        Extremes(end(a.highest, b.lowest), end(a.lowest, b.highest), a.missing + b.missing)
    )
    return with_unpaired(found, unpaired)


def with_unpaired(found: Range, unpaired: int) -> Range:
    cause = f"{unpaired} problems are not in both audits"
    return replace(found, cause=cause) if unpaired else found


def _with_absent(problem: Index, absent: int) -> tuple[Index, Array]:
    problem = np.append(problem, problem.max() + 1 + np.arange(absent))
    return problem, 1 / np.bincount(problem)[problem]


def _evened(c: Array, weight: Array) -> Array:
    """With unknown verdicts set so that right and wrong ones weigh as nearly the same as may be."""
    unknown, c = np.isnan(c), c.copy()
    wanted = weight.sum() / 2 - weight[c == 1].sum()
    c[unknown] = np.cumsum(weight[unknown]) - weight[unknown] / 2 <= wanted
    return c


def _shifted(found: Estimate, by: float, factor: float = 1) -> Estimate:
    ends = (found.metric.value, found.metric.low, found.metric.high)
    value, low, high = (None if x is None else min(1.0, max(0.0, factor * x + by)) for x in ends)
    metric = replace(found.metric, value=value, low=low, high=high)
    return replace(found, metric=metric, errors=factor * found.errors)


def _outcome(name: str, rows: list[Scored], is_high: bool) -> float | None:
    """Of one problem. A sample that is not there is as unknown as an unscored one."""
    verdicts = [is_high if row.correct is None else row.correct for row in rows]
    if name not in catalog.VOTING:
        k = int(name.removeprefix("pass@"))
        verdicts += [is_high] * (k - len(rows))
        return voting.pass_at(k, len(verdicts), sum(verdicts))
    settled = []
    for row, is_right in zip(rows, verdicts, strict=True):
        stated = (
            float(is_right == is_high) if row.grade.confidence is None else row.grade.confidence
        )
        grade = replace(row.grade, verdict="correct" if is_right else "wrong", confidence=stated)
        settled.append(replace(row, grade=grade))
    return elections(settled, weighs=True)[name]
