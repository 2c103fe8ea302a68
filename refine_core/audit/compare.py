"""Paired differences, B minus A, between two audits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from refine_core.audit.gates import apply_gates
from refine_core.audit.metrics import catalog, groups
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.compute import Measurements, Metrics, array, estimate, numbered
from refine_core.audit.metrics.judged import judge_quality, judge_readability
from refine_core.audit.metrics.worst_case import (
    Range,
    WholeSet,
    extremes_of,
    range_of_difference,
    with_unpaired,
)
from refine_core.audit.report import schema
from refine_core.audit.report.responses_file import RESPONSES, read_rows
from refine_core.audit.report.schema import Abstention, Migration, Report
from refine_core.audit.scored import Findings, Scored, by_problem
from refine_core.audit.stats.intervals import Array, Estimate, Index, difference, undefined, weights
from refine_core.data.sources import sample
from refine_core.errors import InputError
from refine_core.judges.judge import Judge
from refine_core.storage.workspace import Workspace
from refine_core.user_code.functions import name_of

RUN_FILE = "run.json"
Samples = list[Scored]


@dataclass(frozen=True)
class Side:
    report: Report
    rows: list[Scored]
    uri: str = ""

    @cached_property
    def problems(self) -> dict[tuple[object, ...], Samples]:
        return by_problem(self.rows)

    @classmethod
    def read(cls, location: str | Path, migrate: Migration | None = None) -> Self:
        """From an audit's folder, or from a run's."""
        place = Workspace.at(location)
        keys = ["audit/"] if place.store.list(RUN_FILE) else ["", "audit/"]
        key = next((k for k in keys if place.store.list(k + schema.FILE)), None)
        if key is None:
            raise InputError(f"{location} has no {schema.FILE}. Give an audit's or a run's output.")
        report = Report.read(place.pull(key + schema.FILE).parent, migrate)
        if report.kind != "audit":
            raise InputError(f"{location} holds a {report.kind} report. Give an audit's output.")
        path = place.pull(key + RESPONSES)
        if len(rows := read_rows(path.parent, report.catalog)) != report.responses:
            raise InputError(
                f"{path} has {len(rows)} responses, but its report counts {report.responses}. "
                "Run the audit again."
            )
        return cls(report, rows, place.store.uri(key.rstrip("/")))


def remeasured(
    report: Report, rows: Sequence[Scored], max_error: float | None = None
) -> Measurements:
    """Some or all of an audit's rows. What it left undefined stays so, for the same reason."""
    max_error = max_error or (report.abstention or Abstention()).max_error
    known = report.catalog
    reasons = {
        name: metric.reason or "none of the shared problems has it"
        for name, metric in report.metrics.items()
        if name in known.set_means or (known.is_score(name) and name in known.specs)
    }
    return Measurements(rows, report.rules, max_error, reasons, known)


class _Paired(NamedTuple):
    """The values of a metric that is about both models."""

    x: Array
    lacking: NDArray[np.bool_]
    problem: Index
    reason: str


@dataclass(frozen=True)
class Change:
    """One problem's samples in both audits."""

    a: Samples
    b: Samples

    @property
    def shares(self) -> tuple[float, float] | None:
        """Of right answers, unless one side has no verdict."""
        a, b = ([r.correct for r in side if r.correct is not None] for side in (self.a, self.b))
        return (fmean(a), fmean(b)) if a and b else None

    @property
    def kind(self) -> str | None:
        if not (shares := self.shares):
            return None
        before, after = (share > 0.5 for share in shares)
        return "same" if before == after else "fixed" if after else "broken"


@dataclass(frozen=True)
class Comparison:
    report: Report
    changes: list[Change]
    """The problems that were broken or fixed."""
    found: Findings


def comparable(a: Side, b: Side) -> catalog.Specs:
    """The metrics that a comparison's gates may name."""
    known = _joint_catalog(a.report, b.report)
    specs = known.specs | {name: known[name] for name in b.report.metrics if known.is_users(name)}
    return {n: x for n, x in specs.items() if x.of_responses and n not in catalog.JUDGE_CHECK}


def _joint_catalog(a: Report, b: Report) -> Catalog:
    of_a, of_b = a.catalog, b.catalog
    for name in a.metrics:
        if name in b.metrics and of_a[name].kind != of_b[name].kind:
            raise InputError(
                f"{name} is another metric in A than in B. Rename one, and audit its model again."
            )
    return Catalog(of_a.own | of_b.own)


def compare(
    a: Side, b: Side, gates: Sequence[str], judge: Judge | None, max_judged: int | None
) -> Comparison:
    if a.report.rules != b.report.rules:
        raise InputError(
            f"A was read by the {a.report.rules} rules and B by the {b.report.rules} ones. "
            "Audit the responses.jsonl of one again, with the other's --rules."
        )
    if not (shared := _pair(a, b)):
        raise InputError("The two audits share no question. Audit both models on the same data.")
    _check_scorers(shared)
    found, known = Findings(warnings=_warnings(a, b, shared)), _joint_catalog(a.report, b.report)
    rows_a, rows_b = [r for c in shared for r in c.a], [r for c in shared for r in c.b]
    max_error = (b.report.abstention or Abstention()).max_error
    of_a, of_b = remeasured(a.report, rows_a, max_error), remeasured(b.report, rows_b, max_error)
    sides = {"A": of_a.estimates(), "B": of_b.estimates()}
    # A method's audit leaves out what does not apply to it.
    had = {catalog.listed_as(name) for side in (a, b) for name in side.report.metrics}
    metrics = _differences(sides["A"], sides["B"], had, known)
    differ = (of_a.threshold, of_a.is_calibrated) != (of_b.threshold, of_b.is_calibrated)
    if differ and "safe_coverage" in metrics and metrics["safe_coverage"].value is not None:
        # Chance alone can move a threshold, and the interval would not know.
        metrics["safe_coverage"] = undefined("A and B have different thresholds").metric
    paired = _changes(shared) | _judged(sample(shared, max_judged, 0), judge, b.report, found)
    for name, (x, _, problem, reason) in paired.items():
        metrics[name] = estimate(name, x, problem, reason, weights(problem)).metric
    only_a, only_b = (len(side.problems) - len(shared) for side in (a, b))
    # What one side skipped may be what only the other has.
    unpaired = (
        only_a + only_b + max(a.report.skipped_rows - only_b, b.report.skipped_rows - only_a, 0)
    )

    def ranges(name: str) -> Range | None:
        if name in paired:
            x, lacking, problem, _ = paired[name]
            absent = math.ceil(unpaired * (problem.max() + 1) / len(shared))
            return with_unpaired(Range.of(extremes_of(name, x, lacking, problem, absent)), unpaired)
        in_a, in_b = (WholeSet(side, unpaired).extremes(name) for side in (of_a, of_b))
        return in_a and in_b and range_of_difference(in_a, in_b, known[name].span, unpaired)

    column = b.report.group_by if a.report.group_by == b.report.group_by else None
    parts_a, parts_b = (groups.split([r.response for r in x], column) for x in (rows_a, rows_b))
    report = Report(
        f"{b.report.subject} (B) against {a.report.subject} (A)",
        {name: metrics[name] for name in sorted(metrics, key=known.position)},
        kind="comparison",
        responses=len(rows_b),
        problems=len(shared),
        rules=b.report.rules,
        scorer=b.report.scorer,
        judge=judge.settings.model if judge else None,
        gates=apply_gates(gates, metrics, ranges),
        warnings=found.warnings,
        notes=["Each interval stands alone. Among twenty differences, one may be clear by chance."],
        definitions=known.own,
        group_by=column,
        groups={
            name: _differences(of_a.estimates(parts_a[name]), of_b.estimates(part), had, known)
            | {n: x for n, x in metrics.items() if n == "safe_coverage" and x.value is None}
            for name, part in parts_b.items()
            if name in parts_a
        },
        baselines={
            side: {n: e.metric for n, e in own.items() if n not in catalog.OWN_SCALE}
            for side, own in sides.items()
        },
    )
    changed = [change for change in shared if change.kind in ("fixed", "broken")]
    return Comparison(report, sorted(changed, key=lambda change: change.kind or ""), found)


def _pair(a: Side, b: Side) -> list[Change]:
    """By the question, since an id may be a row number. Those with another gold come last."""
    pairs = {key: a.problems[key] for key in b.problems if key in a.problems}
    waiting: dict[str, list[Samples]] = {}
    for key, samples in reversed(a.problems.items()):
        if key not in pairs:
            waiting.setdefault(samples[0].response.question, []).append(samples)
    for key, own in b.problems.items():
        if key not in pairs and (left := waiting.get(own[0].response.question)):
            pairs[key] = left.pop()
    return [Change(pairs[key], own) for key, own in b.problems.items() if key in pairs]


def _check_scorers(shared: Sequence[Change]) -> None:
    for [a, *_], [b, *_] in ((change.a, change.b) for change in shared):
        old, new = a.grade.scorer, b.grade.scorer
        if old and new and name_of(old) != name_of(new) and a.response.gold == b.response.gold:
            raise InputError(
                f"A was judged by the scorer {old} and B by {new}. "
                "Audit the responses.jsonl of one again, with the other's --scorer."
            )


def _warnings(a: Side, b: Side, shared: Sequence[Change]) -> list[str]:
    found = [
        f"{left} of the {len(side.problems)} problems of {name} are not in the other audit, "
        "and are left out."
        for name, side in (("A", a), ("B", b))
        if (left := len(side.problems) - len(shared))
    ]
    if bool(a.report.scorer) != bool(b.report.scorer):
        found.append(
            "One audit does not name its scorer, which may have judged otherwise. "
            "Audit its responses.jsonl again."
        )
    elif a.report.scorer_sha256 != b.report.scorer_sha256:
        found.append("The scorer's file is not the same in both audits.")
    if golds := sum(c.a[0].response.gold != c.b[0].response.gold for c in shared):
        found.append(f"{golds} shared questions have another gold answer in B than in A.")
    if any(len(change.a) != len(change.b) for change in shared):
        found.append("The audits differ in their samples of a problem, which favours one in votes.")
    for key in sorted(a.report.sampling.keys() & b.report.sampling.keys() - {"seed"}):
        if (old := a.report.sampling[key]) != (new := b.report.sampling[key]):
            found.append(f"A was asked with {key}={old}, and B with {key}={new}.")
    if a.report.judge and b.report.judge and a.report.judge != b.report.judge:
        found.append("The audits had different judges, so their commitment scores do not compare.")
    return found + [f"{n}: {w}" for n, side in (("A", a), ("B", b)) for w in side.report.warnings]


def _differences(
    a: dict[str, Estimate], b: dict[str, Estimate], had: set[str], known: Catalog
) -> Metrics:
    absent = undefined("it was not measured")
    names = sorted((a | b).keys() - catalog.OWN_SCALE.keys(), key=known.position)
    names = [name for name in names if catalog.listed_as(name) in had]
    return {
        name: difference(a.get(name, absent), b.get(name, absent), known[name].span)
        for name in names
    }


def _changes(shared: Sequence[Change]) -> dict[str, _Paired]:
    kinds = [change.kind for change in shared]
    problem, reason = numbered(range(len(kinds))), "no problem has a verdict in both audits"
    values = {f"{k}_rate": array(x == k if x else None for x in kinds) for k in ("fixed", "broken")}
    return {name: _Paired(x, np.isnan(x), problem, reason) for name, x in values.items()}


def _judged(
    shared: Sequence[Change], judge: Judge | None, of_b: Report, found: Findings
) -> dict[str, _Paired]:
    """Sample j of B meets sample j of A, on what B's own audit would have a judge compare."""
    pairs = [
        (replace(b, scores={}, unmeasured=set()), a)
        for c in shared
        for a, b in zip(c.a, c.b, strict=False)
    ]
    by_quality = "win_rate" in of_b.metrics
    found.explain(catalog.WINS if by_quality else catalog.READABILITY, "it needs a judge")
    if judge and by_quality:
        judge_quality(judge, pairs, found)
    elif judge:
        judge_readability(judge, pairs, of_b.rules, found)
    problem = numbered(n for n, c in enumerate(shared) for _ in zip(c.a, c.b, strict=False))
    return {
        name: _Paired(
            array(row.scores.get(name) for row, _ in pairs),
            np.array([name in row.unmeasured for row, _ in pairs]),
            problem,
            reason,
        )
        for name, reason in found.reasons.items()
    }
