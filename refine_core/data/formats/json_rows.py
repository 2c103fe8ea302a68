"""JSON lines, a JSON array, or any sequence of the two."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, Self

from refine_core.config import limits
from refine_core.data.columns.names import KNOWN, plain_name
from refine_core.data.formats.rows import Origin, Row, numbered, row_of
from refine_core.errors import InputError, excerpt

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
INSPECT_LOG = re.compile(r'\s*\{\s*"version": ?\d+,\s*"status": ?"\w+",\s*"eval":')
_FIX = "Write one object on each line, or one array of objects."


class _Number(float):
    """A JSON number that prints as it was typed, so that an answer such as 1e3 is kept."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Number, (self.text,))


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"the field {name!r} is there twice")
        values[sys.intern(name)] = value
    return values


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=unique_keys)


class _NotJsonError(Exception):
    """Unlike an `InputError`, which is raised past a limit, it may spoil only one row."""


class _Cursor:
    """A place in a text, of which only the current row and one more piece are held."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._at, self._line = "", 0, 1
        self._indent: int | None = None
        """Of the first row."""

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Go to the next character that is no space, and return it; nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read():
                return ""
        if self._indent is None:
            self._indent = len(self._text[: found.start()].rpartition("\n")[2])
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise InputError(f"{self.place}: {limits.TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # No token but a string is longer than this, so any earlier fault is a real one.
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._read(16 * (len(self._text) - self._at))):
                    raise _NotJsonError(self._describe(error)) from None
            except ValueError as error:
                raise _NotJsonError(error) from None
        if end - self._at > limits.ROW_CHARACTERS:
            raise InputError(f"{self.place}: {limits.TOO_LONG}")
        opened = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if opened > limits.NESTING and limits.is_too_deep(value):
            raise InputError(f"{self.place}: {limits.TOO_DEEP}")
        self._move(end)
        return value

    def skip_row(self) -> None:
        """A closing line, or one that is indented further, still belongs to the row."""
        start = re.compile(rf"\n(?=[ \t]{{,{self._indent}}}[^\s}}\]])")
        while not (found := start.search(self._text, self._at)):
            self._move(max(self._at, len(self._text) - 1 - (self._indent or 0)))
            if not self._read():
                return self._move(len(self._text))
        return self._move(found.end())

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._text.count("\n", self._at, error.pos)
        where = f"column {error.colno}" if line == self._line else f"line {line}"
        return f"{error.msg.removesuffix(' at')} at {where}"

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, least: int = 0) -> bool:
        """Add more than `least` characters, so that a long row is parsed only a few times."""
        text = self._text[self._at :]
        if (before := len(text)) > limits.ROW_CHARACTERS:
            raise InputError(f"{self.place}: {limits.TOO_LONG}")
        for piece in self._pieces:
            text += piece
            if len(text) > min(before + least, limits.ROW_CHARACTERS):
                break
        self._text, self._at = text, 0
        return len(text) > before


def json_rows(pieces: Iterator[str], origin: Origin) -> Iterator[Row]:
    cursor, is_first = _Cursor(pieces, origin.name), True
    origin.form.insert(0, "a JSON array" if cursor.peek() == "[" else "JSON lines")
    while cursor.peek():
        if cursor.take("["):
            yield from _array(cursor, origin)
            continue
        place = cursor.place
        try:
            value = cursor.value()
        except _NotJsonError as error:
            yield Row({}, place, origin, f"not valid JSON ({error}). {_FIX}")
            cursor.skip_row()
            continue
        cursor.take(",")
        if is_first and not cursor.peek() and (wrapped := _wrapped(value)):
            origin.form[0] = "a JSON array in an object"
            yield from numbered(wrapped, origin)
        else:
            yield row_of(value, place, origin)
        is_first = False


def inspect_log_rows(pieces: Iterator[str], origin: Origin) -> Iterator[Row]:
    """inspect_ai's JSON log is one object, too large for a row, so its samples are read in turn."""
    cursor = _Cursor(pieces, origin.name)
    origin.form.insert(0, "a JSON log")
    cursor.take("{")
    while not cursor.take("}"):
        try:
            key = cursor.value()
            if not cursor.take(":"):
                raise _NotJsonError("a colon must follow a name")
            if cursor.peek() and key == "samples" and cursor.take("["):
                yield from _array(cursor, origin)
            elif (value := cursor.value()) and key == "status":
                yield from unfinished_log(value, origin)
        except _NotJsonError as error:
            raise InputError(f"{cursor.place}: not valid JSON ({error}). Copy it again.") from None
        cursor.take(",")
        cursor.peek()


def unfinished_log(status: str, origin: Origin) -> Iterator[Row]:
    """A bad row stands for the samples that such a log lacks."""
    if status != "success":
        fault = f"the log's status is {excerpt(status)}, so samples are missing."
        yield Row({}, origin.name, origin, f"{fault} Run `inspect eval-retry`.")


def _array(cursor: _Cursor, origin: Origin) -> Iterator[Row]:
    """A fault here ends the file, since nothing tells where the next row starts."""
    number = 0
    while not cursor.take("]"):
        place, number = cursor.place, number + 1
        try:
            value = cursor.value()
            if not cursor.take(",") and cursor.peek() != "]":
                raise _NotJsonError("a comma or a closing bracket must follow the row")
        except _NotJsonError as error:
            raise InputError(f"{place}: not valid JSON ({error}). {_FIX}") from None
        yield row_of(value, f"{place} (row {number})", origin)


def _wrapped(value: Any) -> list[Any] | None:
    """The rows of a file such as `{"version": 1, "data": [...]}`."""
    if not isinstance(value, dict) or KNOWN.intersection(map(plain_name, value)) - {"id", "info"}:
        return None
    if "eval" in value and isinstance(samples := value.get("samples"), list):  # Its keys sorted.
        return samples
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 else None
