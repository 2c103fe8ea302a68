"""The metrics of graded responses, on all of them or on any part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low, stdev

import numpy as np

from refine_core.audit import catalog
from refine_core.audit.scored import Scored
from refine_core.audit.stats import abstention, calibration, intervals, voting
from refine_core.audit.stats.intervals import Array, Estimate, Index, Metric, undefined
from refine_core.data.sources import source_of
from refine_core.grading.grader import Rules
from refine_core.grading.keys import answer_key
from refine_core.grading.trace import CITABLE, is_trace

Metrics = dict[str, Metric]
_ONE_SAMPLE = "it needs several samples of each problem"
_NO_GOLD = "the problems have no gold answers"
_NO_SCORE = "no response states `Confidence: X/10`"
_NO_BLOCKS = "no response has the blocks to cite"
_CALIBRATION = ("auroc", "brier", "brier_constant", "ece")
_UPSTREAM_MOST_TOKENS = 31_000


@dataclass(frozen=True)
class OverRuns:
    """Run j is sample j of every problem."""

    mean: float
    deviation: float
    runs: int


def estimate(name: str, x: Array, problem: Index, reason: str) -> Estimate:
    """The mean of the known values, with the interval that suits the metric."""
    known = ~np.isnan(x)
    if not known.any():
        return undefined(reason)
    x, problem, kind = x[known], problem[known], catalog.entry(name).kind
    if name == "mean_confidence":
        return calibration.mean_confidence(x, problem)
    if kind == "share":
        return intervals.share(x, problem)
    how = intervals.contrast if kind in ("signed", "score") else intervals.mean
    return how(x, problem, *catalog.RANGES[kind])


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
        self, rows: Sequence[Scored], rules: Rules, max_error: float, reasons: Mapping[str, str]
    ) -> None:
        self._rows, self._rules, self._reasons = rows, rules, dict(reasons)
        self._columns: dict[str, Array] = {}
        self.problem = numbered(row.problem for row in rows)
        self._samples = members(self.problem)
        self._read_grades()
        self._read_votes()
        for name in {*reasons, *(n for row in rows for n in row.scores)} - catalog.SET_MEANS.keys():
            self._columns[name] = array(row.scores.get(name) for row in rows)
        self.p, self.c = self._columns["mean_confidence"], self._columns["accuracy"]
        self.threshold = self._find_threshold(max_error)

    def estimates(self, part: Index | None = None) -> dict[str, Estimate]:
        chosen = slice(None) if part is None else part
        problem = self.problem[chosen]
        found = {
            name: estimate(name, x[chosen], problem, self._reasons.get(name, "it was not measured"))
            for name, x in self._columns.items()
        }
        found |= self._calibration(self.p[chosen], self.c[chosen], problem)
        found |= self._set_means(chosen)
        return {name: found[name] for name in sorted(found, key=catalog.position)}

    def metrics(self, part: Index | None = None) -> Metrics:
        return {name: found.metric for name, found in self.estimates(part).items()}

    def over_runs(self) -> dict[str, OverRuns]:
        """Only whole runs count, and for each metric only those that define it."""
        count = min(map(len, self._samples))
        if count < 2:
            return {}
        values: dict[str, list[float]] = {}
        for run in np.array([samples[:count] for samples in self._samples]).T:
            for name, metric in self.metrics(run).items():
                if metric.value is not None:
                    values.setdefault(name, []).append(metric.value)
        return {n: OverRuns(fmean(v), stdev(v), len(v)) for n, v in values.items() if len(v) > 1}

    def reliability(self) -> list[calibration.Bin]:
        known = ~np.isnan(self.p + self.c)
        return calibration.reliability(self.p[known], self.c[known])

    def risk_coverage(self) -> list[abstention.Point]:
        return abstention.risk_coverage(*self._with_verdict())

    def _with_verdict(self) -> tuple[Array, Array, Index]:
        known = ~np.isnan(self.c)
        return self.p[known], self.c[known], self.problem[known]

    def _add(self, name: str, read: Callable[[Scored], float | None], reason: str = "") -> None:
        self._columns[name] = array(map(read, self._rows))
        self._reasons.setdefault(name, reason)

    def _read_grades(self) -> None:
        has_gold = any(row.response.gold is not None for row in self._rows)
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
            lambda r: None if r.response.gold is None else r.correct is None,
            _NO_GOLD,
        )
        self._add("length_tokens", lambda row: row.response.tokens, "there are no token counts")
        self._add("length_characters", lambda row: len(row.text))
        first = len(self._columns)
        self._add("confidence_rate", lambda row: row.grade.confidence is not None)
        self._add("mean_confidence", lambda row: row.grade.confidence, _NO_SCORE)
        self._add("format_rate", lambda row: row.grade.well_formed)
        has_blocks = any(row.grade.citations or is_trace(row.text) for row in self._rows)
        for tag in CITABLE:
            cited = (tag in row.grade.citations if has_blocks else None for row in self._rows)
            self._columns[f"reference_rate_{tag}"] = array(cited)
            self._reasons[f"reference_rate_{tag}"] = "" if has_blocks else _NO_BLOCKS
        if (
            self._rules == "upstream"
            and (long := self._columns["length_tokens"] > _UPSTREAM_MOST_TOKENS).any()
        ):
            for name in [*self._columns][first:]:
                self._columns[name][long] = np.nan
                self._reasons[name] = (
                    self._reasons[name] or "the upstream rules drop every response"
                )

    def _read_votes(self) -> None:
        sizes = voting.pass_sizes(median_low(map(len, self._samples)))
        for name in (*catalog.VOTING, *(f"pass@{k}" for k in sizes)):
            self._columns[name] = np.full(len(self._rows), np.nan)
            self._reasons[name] = self._reasons["accuracy"] if sizes else _ONE_SAMPLE
        weighs = any(row.grade.confidence is not None for row in self._rows)
        if sizes and not weighs:
            self._reasons["weighted_accuracy"] = _NO_SCORE
        for places in self._samples if sizes else ():
            rows = [self._rows[place] for place in places]
            if verdicts := [row.correct for row in rows if row.correct is not None]:
                found = _elections(rows, weighs)
                for k in (k for k in sizes if k <= len(verdicts)):
                    found[f"pass@{k}"] = voting.pass_at(k, len(verdicts), sum(verdicts))
                for name, value in found.items():
                    self._columns[name][places[0]] = value

    def _find_threshold(self, max_error: float) -> float | None:
        threshold = abstention.safe_threshold(*self._with_verdict(), max_error)
        reached = self.p >= (np.inf if threshold is None else threshold)
        unknown = np.isnan(self.c) | (threshold is None)
        self._columns["safe_coverage"] = np.where(unknown, np.nan, reached)
        self._reasons["safe_coverage"] = self._why_uncalibrated(self.p, self.c) or (
            f"no confidence threshold is shown to hold the error to {max_error:g}"
        )
        return threshold

    def _set_means(self, chosen: Index | slice) -> dict[str, Estimate]:
        """They are measured only where a method has given a reason for them."""
        if not (names := [name for name in catalog.SET_MEANS if name in self._reasons]):
            return {}
        source = numbered(source_of(row.response) for row in self._rows)[chosen]
        absent, problem = np.full(len(self._rows), np.nan), self.problem[chosen]
        seen, without = (
            self._columns.get(name, absent) for name in ("seen_set_rate", "accuracy_no_knowledge")
        )
        values = {
            "mean_accuracy": self.c,
            "mean_accuracy_seen": np.where(seen == 1, self.c, np.nan),
            "mean_accuracy_unseen": np.where(seen == 0, self.c, np.nan),
            "mean_accuracy_no_knowledge": without,
        }
        found = {}
        for name in names:
            x = values[name][chosen]
            sets = [source == number for number in np.unique(source[~np.isnan(x)])]
            parts = [estimate(name, x[own], problem[own], "") for own in sets]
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

    def _calibration(self, p: Array, c: Array, problem: Index) -> dict[str, Estimate]:
        if reason := self._why_uncalibrated(p, c):
            return dict.fromkeys(_CALIBRATION, undefined(reason))
        known = ~np.isnan(p + c)
        p, c, problem = p[known], c[known], problem[known]
        return {
            "auroc": calibration.auroc(p, c, problem),
            "brier": calibration.brier(p, c, problem),
            "brier_constant": calibration.constant_brier(c, problem),
            "ece": calibration.ece(p, c, problem, skip_zero=self._rules == "upstream"),
        }


def _elections(rows: Sequence[Scored], weighs: bool) -> dict[str, float | None]:
    """A response without an answer has no vote, and one without a confidence has no weight."""
    voters = [
        (answer_key(row.grade.extracted, row.response.question), row)
        for row in rows
        if row.grade.extracted is not None
    ]
    equal = [voting.Vote(key, 1, row.correct) for key, row in voters]
    weighted = [voting.Vote(key, row.grade.confidence or 0, row.correct) for key, row in voters]
    return {
        "majority_accuracy": voting.elected(equal),
        "weighted_accuracy": voting.elected(weighted) if weighs else None,
    }
