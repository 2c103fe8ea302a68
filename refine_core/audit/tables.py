"""A report as tables of text, for the terminal and the page alike."""

from dataclasses import dataclass

from refine_core.audit.intervals import Metric
from refine_core.audit.report import Report

_GROUP_METRICS = ("accuracy", "mean_confidence", "format_rate")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def overview(report: Report) -> Table:
    """Each metric, with the baselines' values beside it."""
    columns = [*report.baselines.values(), report.metrics]
    names = [*report.baselines, "final"] if report.baselines else ["value"]
    return Table(
        ["metric", *(f"{name} (95%)" for name in names), "n"],
        [
            [name, *(_cell(column[name]) for column in columns), str(metric.n)]
            for name, metric in report.metrics.items()
        ],
    )


def by_group(report: Report) -> Table | None:
    if report.group_by is None:
        return None
    return Table(
        [report.group_by, *_GROUP_METRICS, "n"],
        [
            [group, *(_cell(metrics[n]) for n in _GROUP_METRICS), str(metrics["format_rate"].n)]
            for group, metrics in report.groups.items()
        ],
    )


def notes(report: Report) -> list[str]:
    """Why each missing figure is missing."""
    missing: dict[tuple[str, str], list[str]] = {}
    for model, metrics in [*report.baselines.items(), ("", report.metrics)]:
        for name, metric in metrics.items():
            if metric.reason:
                missing.setdefault((model and f" of {model}", metric.reason), []).append(name)
    return [f"{', '.join(names)}{of}: {reason}." for (of, reason), names in missing.items()]


def _cell(metric: Metric) -> str:
    if metric.value is None:
        return "undefined"
    digits = 3 if abs(metric.value) < 10 else 0
    value = f"{metric.value:.{digits}f}"
    if metric.low is None:
        return value
    return f"{value} [{metric.low:.{digits}f}, {metric.high:.{digits}f}]"
