"""The metrics of graded responses, on all of them or on any part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low, stdev

import numpy as np

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import BUILT_IN, Catalog
from refine_core.audit.metrics.tasks import Classes, Confusion, JsonResult, commonest_fields
from refine_core.audit.scored import Scored, problem_keys
from refine_core.audit.stats import abstention, calibration, classes, intervals, voting
from refine_core.audit.stats.intervals import (
    Array,
    Estimate,
    Index,
    Metric,
    Weight,
    among,
    undefined,
)
from refine_core.data.sources import source_of
from refine_core.grading.grader import Rules
from refine_core.grading.scorers import NO_GOLD, answer_key
from refine_core.grading.trace import CITABLE, is_trace

Metrics = dict[str, Metric]
_ONE_SAMPLE = "it needs several samples of each problem"
_NO_GOLD = "the problems have no gold answers"
_NO_SCORE = "no response states a confidence with its scale, as `Confidence: X/10` does"
_NO_BLOCKS = "no response has the blocks to cite"
CALIBRATION = ("auroc", "brier", "brier_constant", "ece")
CALIBRATED = ("calibrated_auroc", "calibrated_brier", "calibrated_ece")
_UPSTREAM_MOST_TOKENS = 31_000


@dataclass(frozen=True)
class OverRuns:
    """Run j is sample j of every problem."""

    mean: float
    deviation: float
    runs: int


def kind_of(name: str, x: Array, known: Catalog) -> catalog.Kind:
    """The range of a user's metric is told by its values."""
    if not known.is_users(name):
        return known[name].kind
    x = x[~np.isnan(x)]
    if np.isin(x, (0, 1)).all():
        return "share"
    return "fraction" if ((x >= 0) & (x <= 1)).all() else "number"


def is_of_problems(name: str) -> bool:
    return name in catalog.VOTING or catalog.listed_as(name) == catalog.PASS_AT_K


def estimate(
    name: str,
    x: Array,
    problem: Index,
    reason: str,
    weight: Weight = None,
    kind: catalog.Kind | None = None,
    known: Catalog = BUILT_IN,
) -> Estimate:
    """The mean of the known values, with the interval that suits the metric."""
    counts = ~np.isnan(x)
    if not counts.any():
        return undefined(reason)
    x, problem, kind = x[counts], problem[counts], kind or kind_of(name, x, known)
    weight = None if is_of_problems(name) else among(weight, counts)
    if name in ("mean_confidence", "calibrated_confidence", "field_accuracy") or (
        kind == "fraction" and (known.is_users(name) or known[name].of_pairs)
    ):
        return intervals.mean_with_doubt(x, problem, weight)
    if kind == "share":
        return intervals.share(x, problem, weight)
    how = intervals.contrast if kind in ("signed", "score") else intervals.mean
    return how(x, problem, *catalog.RANGES[kind], weight)


def array(values: Iterable[float | None]) -> Array:
    """None becomes NaN."""
    return np.array(list(values), dtype=float)


def numbered(keys: Iterable[object]) -> Index:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def members(number: Index) -> list[Index]:
    """The places of 0, of 1, and so on."""
    return np.split(np.argsort(number, kind="stable"), np.cumsum(np.bincount(number))[:-1])


class Measurements:
    """An array over the responses for each metric, with NaN where one does not count.

    A metric of whole problems has its value at each problem's first response.
    """

    def __init__(
        self,
        rows: Sequence[Scored],
        rules: Rules,
        max_error: float,
        reasons: Mapping[str, str],
        known: Catalog = BUILT_IN,
    ) -> None:
        self.rows, self.rules, self.max_error, self.known = rows, rules, max_error, known
        self._reasons = dict(reasons)
        self.columns: dict[str, Array] = {}
        self.problem = numbered(problem_keys(rows))
        self.samples = members(self.problem)
        self._read_grades()
        self._read_votes()
        scored = {name for row in rows for name in row.scores}
        for name in {*reasons, *scored} - known.set_means.keys():
            values = (row.scores.get(name) for row in rows)
            self.columns[name] = array(values) if name in scored else np.full(len(rows), np.nan)
        for name in {name for row in rows for name in row.metrics}:
            self.columns[name] = array(row.metrics.get(name) for row in rows)
            self._reasons[name] = "the function returned None for every response"
        self.classes, self._json = Classes.of(rows), [*map(JsonResult.of, rows)]
        if any(self._json):
            self.columns["json_valid_rate"] = array(x.is_valid if x else None for x in self._json)
            self.columns["field_accuracy"] = array(
                x.field_accuracy if x else None for x in self._json
            )
        self.p, self.c = self.columns["mean_confidence"], self.columns["accuracy"]
        self.calibrated = self.columns.get("calibrated_confidence", np.full(len(rows), np.nan))
        self.is_calibrated = not np.isnan(self.calibrated).all()
        self.certified, self.thresholds = self.p, abstention.STATED
        """The confidence that a threshold is certified on. NaN is an answer that is never given."""
        if self.is_calibrated:
            is_declined = self.columns.get("unfamiliar_rate", np.zeros(len(rows))) == 1
            self.certified = np.where(is_declined, np.nan, self.calibrated)
            self.thresholds = abstention.calibrated_thresholds(max_error)
        self.is_new = self.columns.get("train_overlap_rate", np.zeros(len(rows))) != 1
        """Answers to questions that were trained on say nothing of a threshold's error."""
        self.threshold = self._find_threshold(max_error)

    def estimates(self, part: Index | None = None) -> dict[str, Estimate]:
        chosen = slice(None) if part is None else part
        weight = intervals.weights(problem := self.problem[chosen])
        found = {}
        for name, x in self.columns.items():
            kind, reason = kind_of(name, x, self.known), self._why_none(name)
            found[name] = estimate(name, x[chosen], problem, reason, weight, kind, self.known)
        found |= self._calibration(self.p[chosen], self.c[chosen], problem, weight)
        found |= self._calibrated(self.calibrated[chosen], self.c[chosen], problem, weight)
        found |= self._set_means(chosen, weight)
        if self.classes:
            found["macro_f1"] = self.macro_f1(chosen)
        return {name: found[name] for name in sorted(found, key=self.known.position)}

    def metrics(self, part: Index | None = None) -> Metrics:
        return {name: found.metric for name, found in self.estimates(part).items()}

    def over_runs(self) -> dict[str, OverRuns]:
        """Only whole runs count, and for each metric only those that define it."""
        count = min(map(len, self.samples))
        if count < 2:
            return {}
        values: dict[str, list[float]] = {}
        for run in np.array([samples[:count] for samples in self.samples]).T:
            for name, metric in self.metrics(run).items():
                if metric.value is not None:
                    values.setdefault(name, []).append(metric.value)
        return {n: OverRuns(fmean(v), stdev(v), len(v)) for n, v in values.items() if len(v) > 1}

    def reliability(self, p: Array) -> list[calibration.Bin]:
        known = ~np.isnan(p + self.c)
        weight = among(intervals.weights(self.problem), known)
        return calibration.reliability(p[known], self.c[known], weight)

    def risk_coverage(self) -> list[abstention.Point]:
        known = ~np.isnan(self.c) & self.is_new
        weight = among(intervals.weights(self.problem), known)
        p, c, problem = self.certified[known], self.c[known], self.problem[known]
        return abstention.risk_coverage(p, c, problem, weight, self.thresholds)

    def macro_f1(self, chosen: Index | slice = slice(None)) -> Estimate:
        assert self.classes
        gold, given, problem = (
            self.classes.gold[chosen],
            self.classes.given[chosen],
            self.problem[chosen],
        )
        if not (known := gold >= 0).any():
            return undefined(self._reasons["accuracy"])
        weight = among(intervals.weights(problem), known)
        return classes.macro_f1(gold[known], given[known], problem[known], weight)

    def confusion(self) -> Confusion:
        return self.classes.confusion(self.rows) if self.classes else {}

    def fields(self) -> Metrics:
        """The accuracy of each field of JSON, among the responses whose gold has it."""
        weight, found = intervals.weights(self.problem), {}
        for name in commonest_fields(self._json):
            x = array(each.fields.get(name) if each else None for each in self._json)
            found[name] = estimate("accuracy", x, self.problem, "", weight).metric
        return found

    def _set_columns(self) -> dict[str, Array]:
        """Of the means over data sets. They are measured only where a method has given a reason."""
        absent, found = np.full(len(self.rows), np.nan), {}
        for name, spec in self.known.set_means.items():
            x = self.columns.get(spec.mean_of or "", absent)
            if spec.where:
                x = np.where(self.columns.get(spec.where[0], absent) == spec.where[1], x, np.nan)
            found[name] = x
        return {name: x for name, x in found.items() if name in self._reasons}

    def _why_none(self, name: str) -> str:
        return self._reasons.get(name, "it was not measured")

    def _add(self, name: str, read: Callable[[Scored], float | None], reason: str = "") -> None:
        """An episode that a fault ended says nothing of the model."""
        values = (None if row.response.fault else read(row) for row in self.rows)
        self.columns[name] = array(map(read, self.rows) if name == "unscored_rate" else values)
        self._reasons.setdefault(name, reason)

    def _read_grades(self) -> None:
        has_gold = any(row.grade.reason != NO_GOLD for row in self.rows)
        unscored = "every response is unscored" if has_gold else _NO_GOLD
        self._add("accuracy", lambda row: row.correct, unscored)
        # Without golds the task may be a chat, whose replies have no final answer to find.
        self._add(
            "no_answer_rate", lambda r: r.grade.extracted is None if has_gold else None, _NO_GOLD
        )
        self._add(
            "truncated_rate", lambda row: row.response.truncated, "no response says how it ended"
        )
        self._add(
            "unscored_rate",
            lambda r: None if r.grade.reason == NO_GOLD else r.correct is None,
            _NO_GOLD,
        )
        self._add("length_tokens", lambda row: row.response.tokens, "there are no token counts")
        self._add("length_characters", lambda row: len(row.text))
        first = len(self.columns)
        self._add("confidence_rate", lambda row: row.grade.confidence is not None)
        self._add("mean_confidence", lambda row: row.grade.confidence, _NO_SCORE)
        self._add("format_rate", lambda row: row.grade.well_formed)
        has_blocks = any(row.grade.citations or is_trace(row.text) for row in self.rows)
        for tag in CITABLE:
            cited = (tag in row.grade.citations if has_blocks else None for row in self.rows)
            self.columns[f"reference_rate_{tag}"] = array(cited)
            self._reasons[f"reference_rate_{tag}"] = "" if has_blocks else _NO_BLOCKS
        if (
            self.rules == "upstream"
            and (long := self.columns["length_tokens"] > _UPSTREAM_MOST_TOKENS).any()
        ):
            for name in [*self.columns][first:]:
                self.columns[name][long] = np.nan
                self._reasons[name] = (
                    self._reasons[name] or "the upstream rules drop every response"
                )

    def _read_votes(self) -> None:
        sizes = voting.pass_sizes(median_low(map(len, self.samples)))
        for name in (*catalog.VOTING, *(f"pass@{k}" for k in sizes)):
            self.columns[name] = np.full(len(self.rows), np.nan)
            self._reasons[name] = self._reasons["accuracy"] if sizes else _ONE_SAMPLE
        weighs = any(row.grade.confidence is not None for row in self.rows)
        if sizes and not weighs:
            self._reasons["weighted_accuracy"] = _NO_SCORE
        for places in self.samples if sizes else ():
            rows = [self.rows[place] for place in places]
            if verdicts := [row.correct for row in rows if row.correct is not None]:
                found = elections(rows, weighs)
                for k in (k for k in sizes if k <= len(verdicts)):
                    found[f"pass@{k}"] = voting.pass_at(k, len(verdicts), sum(verdicts))
                for name, value in found.items():
                    self.columns[name][places[0]] = value

    def _find_threshold(self, max_error: float) -> float | None:
        p, new = self.certified, self.is_new
        answers = p[new], self.c[new], self.problem[new]
        threshold = abstention.safe_threshold(*answers, max_error, self.thresholds)
        reached = np.nan if threshold is None else (p >= threshold).astype(float)
        self.columns["safe_coverage"] = np.where(new, reached, np.nan)
        lack = self._why_uncalibrated(self.calibrated if self.is_calibrated else self.p, self.c)
        self._reasons["safe_coverage"] = lack or (
            f"no confidence threshold is shown to hold the error to {max_error:g}"
            + ("" if new.all() else " on the questions that training did not have")
        )
        return threshold

    def _set_means(self, chosen: Index | slice, weight: Weight) -> dict[str, Estimate]:
        if not (columns := self._set_columns()):
            return {}
        source = numbered(source_of(row.response) for row in self.rows)[chosen]
        problem, found = self.problem[chosen], {}
        for name, column in columns.items():
            x = column[chosen]
            sets = [source == number for number in np.unique(source[~np.isnan(x)])]
            parts = [
                estimate(name, x[own], problem[own], "", among(weight, own), "share")
                for own in sets
            ]
            found[name] = (
                intervals.unweighted_mean(parts) if parts else undefined(self._reasons[name])
            )
        return found

    def _why_uncalibrated(self, p: Array, c: Array) -> str | None:
        if np.isnan(p).all():
            return _NO_SCORE
        if np.isnan(c).all():
            return self._reasons["accuracy"]
        return "every response with a confidence is unscored" if np.isnan(p + c).all() else None

    def _calibration(
        self, p: Array, c: Array, problem: Index, weight: Weight
    ) -> dict[str, Estimate]:
        if reason := self._why_uncalibrated(p, c):
            return dict.fromkeys(CALIBRATION, undefined(reason))
        known = ~np.isnan(p + c)
        p, c, problem, weight = p[known], c[known], problem[known], among(weight, known)
        return {
            "auroc": calibration.auroc(p, c, problem, weight),
            "brier": calibration.brier(p, c, problem, weight),
            "brier_constant": calibration.constant_brier(c, problem, weight),
            "ece": calibration.ece(p, c, problem, weight, skip_zero=self.rules == "upstream"),
        }

    def _calibrated(
        self, p: Array, c: Array, problem: Index, weight: Weight
    ) -> dict[str, Estimate]:
        if not (known := ~np.isnan(p + c)).any():
            lack = self._why_none("accuracy" if self.is_calibrated else "calibrated_confidence")
            return dict.fromkeys(CALIBRATED, undefined(lack))
        given = p[known], c[known], problem[known], among(weight, known)
        measures = (calibration.auroc, calibration.brier, calibration.ece)
        return {name: measure(*given) for name, measure in zip(CALIBRATED, measures, strict=True)}


def elections(rows: Sequence[Scored], weighs: bool) -> dict[str, float | None]:
    """A response without an answer has no vote, and one without a confidence has no weight."""
    voters = [
        (answer_key(row.grade.extracted, row.response.question, row.grade.scorer), row)
        for row in rows
        if row.grade.extracted is not None
    ]
    equal = [voting.Vote(key, 1, row.correct) for key, row in voters]
    weighted = [voting.Vote(key, row.grade.confidence or 0, row.correct) for key, row in voters]
    return {
        "majority_accuracy": voting.elected(equal),
        "weighted_accuracy": voting.elected(weighted) if weighs else None,
    }
