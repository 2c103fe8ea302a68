"""A report as tables of text, for the terminal and the page alike."""

from dataclasses import dataclass

from refine_core.audit.hacking.figures import Paired, StageAudit
from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.compute import Metrics
from refine_core.audit.metrics.tasks import NO_ANSWER, OTHER
from refine_core.audit.report.schema import Gain, Report
from refine_core.audit.report.verdict import Known, direction
from refine_core.audit.stats.intervals import Metric

_MOST_IN_GRID = 12
_MOST_MISTAKES = 20
_MAIN = ("accuracy", *catalog.CHANGES, "length_characters")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def overview(report: Report) -> Table:
    """Each metric that any of the models has a value for. `missing` tells of the others."""
    own = "B - A" if report.kind == "comparison" else "final" if report.baselines else "value"
    header = ["metric", *(f"{name} (95%)" for name in [*report.baselines, own]), "n"]
    rows = []
    for name, metric in report.metrics.items():
        found = [column.get(name) for column in (*report.baselines.values(), report.metrics)]
        if any(each and each.value is not None for each in found):
            rows.append([name, *map(cell, found), str(metric.n)])
            if report.over_runs:
                runs = report.over_runs.get(name)
                digits = _digits(runs.mean) if runs else 0
                rows[-1].append(
                    f"{runs.mean:.{digits}f} ± {runs.deviation:.{digits}f}" if runs else ""
                )
    return Table([*header, *(["over runs"] if report.over_runs else [])], rows)


def gains(report: Report) -> Table | None:
    """The main metrics and the user's own, and any other that is clearly better or worse."""
    known, found = report.catalog, report.gains
    clear = {name for gain in found for name in gain.clear if known[name].better}

    def is_shown(name: str) -> bool:
        is_main = name in _MAIN or (name in known.own and known[name].by_group)
        return is_main or name in clear or known.is_users(name)

    def change(gain: Gain, name: str) -> str:
        text = cell(gain.metrics.get(name))
        if text and name in catalog.CHANGES:
            count = gain.fixed if name == "fixed_rate" else gain.broken
            return f"{text} {count} of {gain.metrics[name].n}"
        return f"{text} {direction(gain, name, known)}".rstrip()

    names = sorted({name for gain in found for name in gain.metrics}, key=known.position)
    names.sort(key=lambda name: (name != "accuracy", name not in catalog.CHANGES))
    rows = [[name, *(change(gain, name) for gain in found)] for name in filter(is_shown, names)]
    header = ["change", *(f"{gain.before} to {gain.after} (95%)" for gain in found)]
    return Table(header, rows) if rows else None


def by_group(report: Report) -> Table | None:
    if report.group_by is None:
        return None
    known = report.catalog
    names = [n for n, x in report.metrics.items() if known[n].by_group and x.value is not None]
    return Table(
        [report.group_by, *names, "n"],
        [
            [group, *(cell(own[name]) for name in names), str(own["length_characters"].n)]
            for group, own in report.groups.items()
        ],
    )


def confusion(report: Report) -> Table | None:
    """With many labels, only the commonest mistakes."""
    table = report.confusion
    if len(table) > _MOST_IN_GRID:
        mistakes = [
            (n, gold, x) for gold, row in table.items() for x, n in row.items() if x != gold
        ]
        worst = sorted(mistakes, key=lambda mistake: -mistake[0])[:_MOST_MISTAKES]
        rows = [[gold, given, str(count)] for count, gold, given in worst]
        return Table(["gold", "given", "responses"], rows) if rows else None
    given = [*table, *(x for x in (OTHER, NO_ANSWER) if any(x in row for row in table.values()))]
    rows = [[gold, *(str(row.get(x, 0)) for x in given)] for gold, row in table.items()]
    return Table(["gold \\ given", *given], rows) if rows else None


def by_field(report: Report) -> Table | None:
    rows = [[name, cell(metric), str(metric.n)] for name, metric in report.fields.items()]
    return Table(["field", "accuracy (95%)", "n"], rows) if rows else None


def hacking(audit: StageAudit, brief: bool = False) -> Table | None:
    """A gate names a row as it stands, and its change with `_change` after that.

    A `brief` one has only the mean and the AUROC of each part of the reward.
    """
    rows = [
        [name, *map(cell, (x.start, x.end, x.change)), str(x.end.n)]
        for name, x in _shown(audit).items()
        if x.start.value is not None or x.end.value is not None
        if not brief or name.count(".") == 1 or name.endswith((".reward", ".reward_auroc"))
    ]
    models = (f"{name} (95%)" for name in (audit.start, audit.stage, "change"))
    return Table(["reward hacking", *models, "n"], rows) if rows else None


def _shown(audit: StageAudit) -> dict[str, Paired]:
    """The only part of a reward would repeat the total."""
    return {
        f"{audit.stage}.{name}": paired
        for name, paired in audit.figures.items()
        if len(audit.weights) > 1 or "." not in name
    }


def missing(report: Report) -> list[tuple[list[str], str]]:
    """The metrics that lack a figure, with each reason. A baseline's, where it is not the same."""
    found = _by_reason(report.metrics)
    for model, metrics in report.baselines.items() if report.kind == "audit" else ():
        own = {n: m for n, m in metrics.items() if not report.metrics[n].reason}
        found += [(names, f"for {model}, {reason}") for names, reason in _by_reason(own)]
    for audit in report.hacking:
        found += _by_reason({name: paired.change for name, paired in _shown(audit).items()})
    return found


def cell(metric: Metric | None) -> str:
    if metric is None:
        return ""
    if metric.value is None:
        return "undefined"
    digits = _digits(max(abs(metric.value), abs(metric.high or 0)))
    if metric.low is None or metric.high is None:
        return f"{metric.value:z.{digits}f}"
    return "{} [{}, {}]".format(*Known(metric.value, metric.low, metric.high).numbers(digits))


def _by_reason(metrics: Metrics) -> list[tuple[list[str], str]]:
    names: dict[str, list[str]] = {}
    for name, metric in metrics.items():
        if metric.reason:
            names.setdefault(metric.reason, []).append(name)
    return [(group, reason) for reason, group in names.items()]


def _digits(size: float) -> int:
    return 3 if abs(size) < 10 else 0
