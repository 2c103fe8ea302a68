"""Paired differences, B minus A, between two audits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from refine_core.audit import catalog, groups
from refine_core.audit import report as reports
from refine_core.audit.gates import apply_gates
from refine_core.audit.judged import judge_quality, judge_readability
from refine_core.audit.metrics import Measurements, Metrics, array, estimate, numbered
from refine_core.audit.report import Abstention, Report
from refine_core.audit.scored import RESPONSES, Findings, Scored, by_problem, read_rows
from refine_core.audit.stats.intervals import Estimate, difference, undefined
from refine_core.data.sources import sample
from refine_core.errors import InputError
from refine_core.judges.judge import Judge
from refine_core.storage.workspace import Workspace

RUN_FILE = "run.json"
Samples = list[Scored]


@dataclass(frozen=True)
class Side:
    report: Report
    rows: list[Scored]
    uri: str

    @classmethod
    def read(cls, location: str | Path) -> Self:
        """From an audit's folder, or from a run's."""
        place = Workspace.at(location)
        keys = ["audit/"] if place.store.list(RUN_FILE) else ["", "audit/"]
        key = next((k for k in keys if place.store.list(k + reports.FILE)), None)
        if key is None:
            raise InputError(
                f"{location} has no {reports.FILE}. Give an audit's or a run's output."
            )
        report = Report.read(place.pull(key + reports.FILE).parent)
        if report.kind != "audit":
            raise InputError(f"{location} holds a {report.kind} report. Give an audit's output.")
        path = place.pull(key + RESPONSES)
        if len(rows := read_rows(path.parent)) != report.responses:
            raise InputError(
                f"{path} has {len(rows)} responses, but its report counts {report.responses}. "
                "Run the audit again."
            )
        return cls(report, rows, place.store.uri(key.rstrip("/")))

    def measured(self, rows: Sequence[Scored], max_error: float) -> Measurements:
        """On the shared problems. What the audit left undefined stays so, for the same reason."""
        computed = Measurements(rows[:1], self.report.rules, max_error, {}).estimates()
        reasons = {
            name: metric.reason or "none of the shared problems has it"
            for name, metric in self.report.metrics.items()
            if name not in computed and name in catalog.COMPARED
        }
        return Measurements(rows, self.report.rules, max_error, reasons)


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


def compare(
    a: Side, b: Side, gates: Sequence[str], judge: Judge | None, max_judged: int | None
) -> Comparison:
    if a.report.rules != b.report.rules:
        raise InputError(
            f"A was read by the {a.report.rules} rules and B by the {b.report.rules} ones. "
            "Audit the responses.jsonl of one again, with the other's --rules."
        )
    if not (shared := _pair(a.rows, b.rows)):
        raise InputError("The two audits share no question. Audit both models on the same data.")
    found = Findings(warnings=_warnings(a, b, shared))
    rows_a, rows_b = [r for c in shared for r in c.a], [r for c in shared for r in c.b]
    max_error = (b.report.abstention or Abstention()).max_error
    of_a, of_b = a.measured(rows_a, max_error), b.measured(rows_b, max_error)
    sides = {"A": of_a.estimates(), "B": of_b.estimates()}
    # A method's audit leaves out what does not apply to it.
    had = {catalog.listed_as(name) for side in (a, b) for name in side.report.metrics}
    metrics = _changes(shared) | _differences(sides["A"], sides["B"], had)
    if of_a.threshold != of_b.threshold and metrics["safe_coverage"].value is not None:
        # Chance alone can move a threshold, and the interval would not know.
        metrics["safe_coverage"] = undefined("A and B have different thresholds").metric
    metrics |= _judged(sample(shared, max_judged, 0), judge, b.report, found)
    column = b.report.group_by if a.report.group_by == b.report.group_by else None
    parts_a, parts_b = (groups.split([r.response for r in x], column) for x in (rows_a, rows_b))
    report = Report(
        f"{b.report.subject} (B) against {a.report.subject} (A)",
        {name: metrics[name] for name in sorted(metrics, key=catalog.position)},
        kind="comparison",
        responses=len(rows_b),
        problems=len(shared),
        rules=b.report.rules,
        judge=judge.settings.model if judge else None,
        gates=apply_gates(gates, metrics),
        warnings=found.warnings,
        notes=["Each interval stands alone. Among twenty differences, one may be clear by chance."],
        group_by=column,
        groups={
            name: _differences(of_a.estimates(parts_a[name]), of_b.estimates(part), had)
            | {n: metrics[n] for n in ["safe_coverage"] if metrics[n].value is None}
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


def _pair(a: Sequence[Scored], b: Sequence[Scored]) -> list[Change]:
    """By the question, since an id may be a row number. Ids settle a question that repeats."""
    of_a, of_b = by_problem(a), by_problem(b)
    pairs = {
        id_: of_a.pop(id_)
        for id_, own in of_b.items()
        if id_ in of_a and of_a[id_][0].response.question == own[0].response.question
    }
    waiting: dict[str, list[Samples]] = {}
    for samples in reversed(of_a.values()):
        waiting.setdefault(samples[0].response.question, []).append(samples)
    for id_, own in of_b.items():
        if id_ not in pairs and (left := waiting.get(own[0].response.question)):
            pairs[id_] = left.pop()
    return [Change(pairs[id_], own) for id_, own in of_b.items() if id_ in pairs]


def _warnings(a: Side, b: Side, shared: Sequence[Change]) -> list[str]:
    found = [
        f"{left} of the {side.report.problems} problems of {name} are not in the other audit, "
        "and are left out."
        for name, side in (("A", a), ("B", b))
        if (left := side.report.problems - len(shared))
    ]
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


def _differences(a: dict[str, Estimate], b: dict[str, Estimate], had: set[str]) -> Metrics:
    absent = undefined("it was not measured")
    names = sorted((a | b).keys() - catalog.OWN_SCALE.keys(), key=catalog.position)
    names = [name for name in names if catalog.listed_as(name) in had]
    return {
        name: difference(a.get(name, absent), b.get(name, absent), catalog.span(name))
        for name in names
    }


def _changes(shared: Sequence[Change]) -> Metrics:
    kinds = [change.kind for change in shared]
    problem, reason = numbered(range(len(kinds))), "no problem has a verdict in both audits"
    values = {f"{k}_rate": array(x == k if x else None for x in kinds) for k in ("fixed", "broken")}
    return {name: estimate(name, x, problem, reason).metric for name, x in values.items()}


def _judged(
    shared: Sequence[Change], judge: Judge | None, of_b: Report, found: Findings
) -> Metrics:
    """Sample j of B meets sample j of A, on what B's own audit would have a judge compare."""
    pairs = [(replace(b, scores={}), a) for c in shared for a, b in zip(c.a, c.b, strict=False)]
    by_quality = "win_rate" in of_b.metrics
    found.explain(catalog.WINS if by_quality else catalog.READABILITY, "it needs a judge")
    if judge and by_quality:
        judge_quality(judge, pairs, found)
    elif judge:
        judge_readability(judge, pairs, of_b.rules, found)
    problem = numbered(row.problem for row, _ in pairs)
    return {
        name: estimate(name, array(row.scores.get(name) for row, _ in pairs), problem, why).metric
        for name, why in found.reasons.items()
    }
