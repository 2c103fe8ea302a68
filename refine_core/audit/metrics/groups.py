"""The column by whose values an audit is broken down."""

import re
from collections.abc import Sequence

from refine_core.audit.metrics.compute import members, numbered
from refine_core.audit.stats.intervals import Index
from refine_core.data.layouts.responses import MODEL_COLUMN
from refine_core.data.records import Problem, Response
from refine_core.data.sources import SOURCE_COLUMN, source_of
from refine_core.errors import InputError, suggest

_MOST_GROUPS = 100


def group_column(records: Sequence[Problem | Response], group_by: str | None) -> str | None:
    """Check the column. Several sources, or several models' answers, are grouped by default."""
    if group_by is None:
        if all(map(source_of, records)):
            return SOURCE_COLUMN
        return MODEL_COLUMN if all(MODEL_COLUMN in r.columns for r in records) else None
    known = dict.fromkeys(name for record in records for name in record.columns)
    if group_by not in known:
        raise InputError(f"There is no column {group_by!r} to group by. {suggest(group_by, known)}")
    if (count := len({group_of(record, group_by) for record in records})) > _MOST_GROUPS:
        raise InputError(
            f"Column {group_by!r} has {count} values. Group by one with at most {_MOST_GROUPS}."
        )
    return group_by


def group_of(record: Problem | Response, column: str) -> str:
    value = record.columns.get(column)
    return "(none)" if value in (None, "") else str(value)


def split(records: Sequence[Response], column: str | None) -> dict[str, Index]:
    """The places of each group's records, with the groups in natural order."""
    if column is None:
        return {}
    names = [group_of(record, column) for record in records]
    places = dict(zip(dict.fromkeys(names), members(numbered(names)), strict=True))
    return {name: places[name] for name in sorted(places, key=_natural)}


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
