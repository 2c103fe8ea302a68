"""Finding a record's fields among a row's columns."""

import datetime
import json
import math
import re
import shlex
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any

from refine_core.data.columns.names import FIELD_OF, NAMES, plain_name
from refine_core.data.formats.rows import Row, UnclearError, option
from refine_core.errors import InputError, excerpt, suggest
from refine_core.user_code.functions import is_own

_VERL_GOLD = "reward_model.ground_truth"
SWIFT_GOLD = "labels"
_LIST_AS_TEXT = re.compile(r"""\[(['"])([^'"]*)\1\]""")
_SHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|#{4,})")
_ABSENT = object()
_SCALAR = (str, int, float, Decimal)


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def is_empty(value: Any) -> bool:
    """Also what a table or a fixed schema holds in place of nothing."""
    if isinstance(value, dict | list):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return is_blank(value) or (isinstance(value, str) and value.strip() in ("[]", "{}", "null"))


def is_whole_text(value: Any) -> bool:
    """JSON can hold half of a Unicode character, which no tokenizer takes."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def trimmed(text: str) -> str:
    """Without the spaces around it, but for the indentation of a first line among several."""
    indented = re.match(r"(?:[ \t]*\r?\n)*((?: {2}|\t)[ \t]*)\S", text)
    return (indented[1] if indented and "\n" in text.strip() else "") + text.strip()


@lru_cache(maxsize=16)
def _candidates(columns: tuple[str, ...], taken: tuple[str, ...]) -> dict[str, list[str]]:
    """For each field, the columns of its first group that has any. Most rows share one answer."""
    by_name: dict[str, list[str]] = {}
    for column in columns:
        by_name.setdefault(plain_name(column), []).append(column)
    for column in taken:
        by_name.pop(plain_name(column), None)
    found = {}
    for field, groups in NAMES.items():
        each = ([column for name in group for column in by_name.get(name, [])] for group in groups)
        found[field] = next(filter(None, each), [])
    return found


class Fields:
    """One row, read by field name. A column that the user chose for a field is no other's."""

    def __init__(self, row: Row, scorer: str = "auto") -> None:
        self.columns, self._chosen = row.values, row.origin.source.columns
        """The ignored ones too, since the user's own functions may read them."""
        self.ignored = {*map(plain_name, row.origin.source.ignore_columns)}
        self.row = row = (
            replace(row, values=self.without_ignored(row.values)) if self.ignored else row
        )
        self._candidates = _candidates(tuple(row.values), tuple(self._chosen.values()))
        self.used: dict[str, str] = {}
        """The column of each field that was read."""
        self.sought: set[str] = set()
        """The fields that the layout would have read, had they been there."""
        self.scorer = scorer
        """It decides whether a gold may be a list, or absent."""

    def column(self, field: str) -> str | None:
        if (chosen := self._chosen.get(field)) is not None:
            return self._find(chosen) if chosen else None
        if len(found := self._candidates[field]) > 1:
            return self._agreed(field, found)
        return found[0] if found else self._tools_gold() if field == "gold" else None

    def value(self, field: str) -> Any:
        self.sought.add(field)
        if (column := self.column(field)) is None:
            return None
        self.used[field] = column
        return self._cell(column)

    def peek(self, field: str) -> Any:
        """As `value`, for a caller that may not use it."""
        return self._cell(column) if (column := self.column(field)) else None

    def is_chosen(self, field: str) -> bool:
        """Whether the user has named its column, or said that it has none."""
        return field in self._chosen

    def without_ignored(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in values.items() if plain_name(name) not in self.ignored}

    def optional_text(self, field: str) -> str | None:
        """Return text, or a number as it was typed; None when the cell is absent or blank."""
        value = self._one_gold(self.value(field)) if field == "gold" else self.value(field)
        if field == "solution" and isinstance(value, list) and len(value) == 1:
            [value] = value
        if is_blank(value):
            return None
        if isinstance(value, bool) and field in ("gold", "label"):
            return str(value).lower()
        if isinstance(value, bool) or not isinstance(value, _SCALAR):
            raise self.error(field, _why_no_text(value, field))
        text = str(value).strip()
        if self.row.origin.is_table and _SHEET_ERROR.fullmatch(text):
            raise self.error(
                field, f"holds the error {text}. Correct its formula, or type the value."
            )
        if not is_whole_text(text):
            raise self.error(field, "holds half of a Unicode character. Remove the \\ud... escape.")
        return text

    def text(self, field: str) -> str:
        if (text := self.optional_text(field)) is None:
            raise self.missing(field)
        return text

    def missing(self, field: str) -> InputError:
        if self.column(field):
            return self.error(field, "is empty. Fill it in, or remove the row.")
        names = ", ".join(name for group in NAMES[field] for name in group)
        free = [column for column in self.row.values if column not in self._chosen.values()]
        other = "other " * (len(free) < len(self.row.values))
        return InputError(
            f"{self.row.place}: no {field} among the {other}columns {excerpt(free, 200)}."
            f" Known names: {names}. {self.how_to_choose(field, 'NAME')}"
        )

    def error(self, field: str, cause: str) -> InputError:
        return self.row.error(self.column(field) or field, cause)

    def _tools_gold(self) -> str | None:
        """Where verl and ms-swift keep it. Elsewhere, `labels` is a list of verdicts or tokens."""
        if isinstance(self._cell(_VERL_GOLD), (*_SCALAR, list)):
            return _VERL_GOLD
        labels = self._cell(SWIFT_GOLD)
        is_answer = isinstance(labels, (*_SCALAR, NoneType)) and not isinstance(labels, bool)
        is_only = self._candidates["messages"] and not self._candidates["solution"]
        return SWIFT_GOLD if is_answer and is_only else None

    def _one_gold(self, gold: Any) -> Any:
        """A list of several plain values is left, as all or any of them may be meant."""
        if isinstance(gold, str) and (found := _LIST_AS_TEXT.fullmatch(gold)):
            # Elsewhere than in verl's column, valid JSON is a gold for the `json` scorer.
            is_pandas = found[1] == "'" and self.row.origin.is_table
            if is_pandas or self.column("gold") == _VERL_GOLD:
                gold = [found[2].replace("\\\\", "\\")]
        is_plain = isinstance(gold, list) and not any(isinstance(x, dict | list) for x in gold)
        if is_plain and self.scorer != "json" and not is_own(self.scorer):
            return gold if len({*map(str, gold)}) > 1 else next(iter(gold), None)
        is_json = isinstance(gold, dict | list)
        return json.dumps(gold, ensure_ascii=False, default=_plain_value) if is_json else gold

    def how_to_choose(self, field: str, column: str) -> str:
        entry = f"columns: {{{field}: {column}}}"
        how = option(self.row.origin.source, f"column {shlex.quote(f'{field}={column}')}", entry)
        return f"Name the column with {how}."

    def how_to_ignore(self, column: str) -> str:
        entry = f"ignore_columns: [{json.dumps(column, ensure_ascii=False)}]"
        how = option(self.row.origin.source, f"ignore-column {shlex.quote(column)}", entry)
        return f"To go on without it, give {how}."

    def _find(self, chosen: str) -> str:
        if self._cell(chosen) is not _ABSENT:
            return chosen
        for column in self.row.values:
            if plain_name(column) == plain_name(chosen):
                return column
        raise self.row.error(chosen, f"not found. {suggest(chosen, self.row.values)}")

    def _cell(self, column: str) -> Any:
        """A name with dots leads into an object, unless a column has that very name."""
        value: Any = self.row.values
        if column in value:
            return value[column]
        for key in column.split("."):
            value = value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT
        return value

    def _agreed(self, field: str, found: list[str]) -> str:
        values = self.row.values
        first, *others = [column for column in found if not is_blank(values[column])] or found[:1]
        for other in others:
            if str(values[other]).strip() != str(values[first]).strip():
                raise UnclearError(
                    f"{self.row.place}: {first!r} and {other!r} could both be the {field}. "
                    + self.how_to_choose(field, first)
                )
        return first


def check_field_names(columns: dict[str, str]) -> None:
    for field in columns:
        if field not in NAMES:
            owner = FIELD_OF.get(field)
            hint = f"Did you mean {owner!r}?" if owner else suggest(field, NAMES)
            raise InputError(f"There is no field {field!r}. {hint} The field comes first.")


def _plain_value(value: Any) -> Any:
    return float(value) if isinstance(value, Decimal) else str(value)


def _why_no_text(value: Any, field: str) -> str:
    if isinstance(value, list) and field == "gold":
        return (
            f"expected text, got {excerpt(value)}. Write one answer. If the list is the answer, "
            "set the scorer to json; if any item will do, to a function of your own."
        )
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return (
            f"holds a date or a time ({value}), as a spreadsheet makes of 1/2 or 3:4. "
            "Format the column as text, and type it again."
        )
    return f"expected text, got {excerpt(value)}. Write it as a string."
