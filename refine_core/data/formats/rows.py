"""A row of a user's file, and where it came from."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from refine_core.config.job import Source
from refine_core.data.remarks import remark
from refine_core.errors import InputError, excerpt


class UnclearError(InputError):
    """A file can be read in two ways. That is no bad row to skip: an option must settle it."""


@dataclass
class Origin:
    """One file, with the options of its source, and what its reader has found out about it."""

    name: str
    source: Source
    form: list[str] = field(default_factory=list)
    """Such as its format, encoding and separator, in words."""
    has_semicolons: bool = False
    """In such a table, `1,250` may mean one and a quarter."""
    is_unifiedqa: bool = False
    is_table: bool = False
    tool: str | None = None
    """The program whose log it is."""
    said: set[str] = field(default_factory=set)

    def remark_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            remark(message)


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    place: str
    """The file and line, for error messages."""
    origin: Origin
    fault: str | None = None
    """Why it could not be read, where the rows after it still can."""

    def error(self, field: str, cause: str) -> InputError:
        return InputError(f"{self.place}, field {field!r}: {cause}")


def row_of(value: Any, place: str, origin: Origin) -> Row:
    if isinstance(value, dict):
        return Row(value, place, origin)
    return Row({}, place, origin, f"expected an object with named fields, got {excerpt(value)}.")


def numbered(values: Iterable[Any], origin: Origin) -> Iterator[Row]:
    for number, value in enumerate(values, start=1):
        yield row_of(value, f"{origin.name}, row {number}", origin)


def option(source: Source, flag: str, entry: str = "") -> str:
    """How to set an option of a source, in a command and in a job."""
    key, _, value = flag.partition(" ")
    path = source.path if re.fullmatch(r"[\w./-]{1,40}", source.path) else "FILE"
    entry = entry or f"{key}: {value}"
    return f"--{flag}, or in a job write the source as `{{path: {path}, {entry}}}`"
