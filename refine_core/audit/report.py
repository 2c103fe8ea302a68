"""An audit from responses to its folder: report.json, report.html and responses.jsonl."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from refine_core.audit.calibration import Bin, reliability
from refine_core.audit.intervals import Metric
from refine_core.audit.metrics import Scored, measure, stated
from refine_core.data.records import Problem, Response
from refine_core.data.sources import SOURCE_COLUMN
from refine_core.errors import InputError, suggest
from refine_core.grading.grader import Rules, grade_all
from refine_core.storage.files import write_json
from refine_core.telemetry.progress import warn

FORMAT_VERSION = 1
Metrics = dict[str, Metric]
_MOST_GROUPS = 100


@dataclass(frozen=True)
class Report:
    """What report.json holds."""

    subject: str
    metrics: Metrics
    rules: Rules = "strict"
    reliability: list[Bin] = field(default_factory=list)
    group_by: str | None = None
    groups: dict[str, Metrics] = field(default_factory=dict)
    baselines: dict[str, Metrics] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        def without_empty_reasons(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in items if (name, value) != ("reason", None)}

        values = asdict(self, dict_factory=without_empty_reasons)
        write_json(folder / "report.json", {"format_version": FORMAT_VERSION, **values})

    @classmethod
    def read(cls, folder: Path) -> Self:
        def metrics(stored: Mapping[str, Any]) -> Metrics:
            return {name: Metric(**values) for name, values in stored.items()}

        path = folder / "report.json"
        try:
            stored = json.loads(path.read_bytes())
            return cls(
                stored["subject"],
                metrics(stored["metrics"]),
                stored["rules"],
                [Bin(**values) for values in stored["reliability"]],
                stored["group_by"],
                {name: metrics(values) for name, values in stored["groups"].items()},
                {name: metrics(values) for name, values in stored["baselines"].items()},
            )
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} is missing or damaged. Run with --redo audit.") from None


def score(responses: Sequence[Response], rules: Rules) -> list[Scored]:
    grades = grade_all(responses, rules=rules)
    rows = [Scored(response, grade) for response, grade in zip(responses, grades, strict=True)]
    reasons = Counter(row.grade.reason for row in rows if row.response.gold is not None)
    for reason, count in reasons.items():
        if reason:
            warn(f"{count} of {len(rows)} responses are unscored ({reason}).")
    return rows


def summarise(rows: Sequence[Scored], subject: str, rules: Rules, group_by: str | None) -> Report:
    column = group_column([row.response for row in rows], group_by)
    groups: dict[str, list[Scored]] = defaultdict(list)
    for row in rows if column else ():
        groups[_group(row.response, column or "")].append(row)
    return Report(
        subject,
        measure(rows, rules),
        rules,
        reliability(*stated(rows)[:2]),
        column,
        {name: measure(groups[name], rules) for name in sorted(groups, key=_natural)},
    )


def group_column(records: Sequence[Problem | Response], group_by: str | None) -> str | None:
    """Check the column to group by. Data from several sources is grouped by source by default."""
    if group_by is None:
        mixed = all(str(r.id).startswith(f"{r.columns.get(SOURCE_COLUMN)}/") for r in records)
        return SOURCE_COLUMN if mixed else None
    known = dict.fromkeys(name for record in records for name in record.columns)
    if group_by not in known:
        raise InputError(f"There is no column {group_by!r} to group by. {suggest(group_by, known)}")
    if (count := len({_group(record, group_by) for record in records})) > _MOST_GROUPS:
        raise InputError(
            f"Column {group_by!r} has {count} values. Group by one with at most {_MOST_GROUPS}."
        )
    return group_by


def response_row(response: Response, column: str | None) -> dict[str, Any]:
    """A line of responses.jsonl, which `refine audit --responses` reads back."""
    names = ("id", "question", "gold", "response", "reasoning", "tokens", "truncated")
    group = {column: response.columns.get(column)} if column else {}
    return group | {name: getattr(response, name) for name in names}


def _group(record: Problem | Response, column: str) -> str:
    value = record.columns.get(column)
    return "(none)" if value in (None, "") else str(value)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
