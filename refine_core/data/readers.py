"""Files as rows that know where they came from."""

import codecs
import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from refine_core.errors import InputError, excerpt
from refine_core.storage.mirror import is_s3, local_path

UNIFIEDQA = re.compile(r"\\n *\([Aa]\)")
"""Where the choices begin in that format. Its separator is a backslash and an n."""
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    place: str
    """The file and line, for error messages."""
    decimal_comma: bool = False
    """Whether the file is of a kind in which `1,250` may mean one and a quarter."""
    is_unifiedqa: bool = False

    def error(self, field: str, cause: str) -> InputError:
        return InputError(f"{self.place}, field {field!r}: {cause}")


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


def read_rows(location: str) -> list[Row]:
    """Read JSON lines, a JSON array, CSV, TSV, UnifiedQA's or Parquet. Text may be gzipped."""
    if "://" in location and not is_s3(location):
        raise InputError(
            f"Cannot read {location}. Give a file, s3://BUCKET/KEY, hf://NAME or builtin:NAME."
        )
    if rows := _plain_json_lines(location):
        return rows
    path, content = Path(location), _read_bytes(location)
    if content.startswith(b"PAR1"):
        rows = list(_parquet(content, location))
    elif content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{location} is a workbook or an archive. Save it as CSV or JSON lines.")
    else:
        text = _decode(content, location)
        is_json = text.lstrip().startswith(("{", "[")) or ".json" in "".join(path.suffixes[-2:])
        is_unified = _is_unifiedqa(text)
        rows = list((_unifiedqa if is_unified else _json if is_json else _table)(text, location))
    if not rows:
        raise InputError(f"{location} has no rows. Add some, or name another file.")
    return rows


def read_text(location: str | Path) -> str:
    """Read a text file in UTF-8, or in any Unicode encoding that starts with its mark."""
    return _decode(_read_bytes(location), str(location))


def numbered(values: Iterable[Any], location: str) -> Iterator[Row]:
    for number, value in enumerate(values, start=1):
        yield _row(value, f"{location}, row {number}")


def _read_bytes(location: str | Path) -> bytes:
    path = local_path(location)
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{location} is a damaged gzip file. Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error.strerror}. Check the path.") from None


def _decode(content: bytes, location: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{location}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{location} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, got {excerpt(value)}.")
    return Row(value, place)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {sys.intern(name): value for name, value in pairs}
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {max(names, key=names.count)!r} is there twice")
    return values


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_unique_keys)


def _plain_json_lines(location: str) -> list[Row]:
    """Read the usual large file by lines, in a third of the memory. Any other gives no rows."""
    if not (path := local_path(location)).is_file():  # A pipe can be read only once.
        return []
    try:
        with path.open("rb") as raw:
            file = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            return [
                _row(_DECODER.decode(line.decode("utf-8-sig")), f"{location}, line {number}")
                for number, line in enumerate(file, start=1)
                if line.strip()
            ]
    except (OSError, EOFError, ValueError, RecursionError, zlib.error):
        return []


def _json(text: str, location: str) -> Iterator[Row]:
    start, line, counted = re.compile(r"\S"), 1, 0
    found = start.search(text)
    while found:
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = _DECODER.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(
                f"{location}, line {line}: not valid JSON ({cause}). "
                "Write one object on each line, or one array of objects."
            ) from None
        if isinstance(value, list):
            yield from numbered(value, location)
        else:
            yield _row(value, f"{location}, line {line}")
        found = start.search(text, end)


def _table(text: str, location: str) -> Iterator[Row]:
    first_line = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
    separator = max(",\t;|", key=first_line.count)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{location}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                continue
            if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under a header of {len(header)}. Put the "
                    f"column names in the first row, and quote cells that hold {separator!r}."
                )
            pairs = [(name, cell) for name, cell in zip(header, cells, strict=False) if name]
            try:
                yield Row(_unique_keys(pairs), place, decimal_comma=separator == ";")
            except ValueError as error:
                raise InputError(f"{location}: {error}. Rename one column.") from None
    except csv.Error as error:
        raise InputError(
            f'{location}, line {line}: broken quoting ({error}). Write " as "" in a quoted cell.'
        ) from None


def _is_unifiedqa(text: str) -> bool:
    """By its first line. If that is faulty, but no header, the next one tells."""
    first, second, *_ = [*text.lstrip().split("\n", 2), ""]
    if UNIFIEDQA.search(first.rpartition("\t")[0]):
        return True
    return "\\n" in first and bool(UNIFIEDQA.search(second.rpartition("\t")[0]))


def _unifiedqa(text: str, location: str) -> Iterator[Row]:
    """It has no header and no quoting."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            place, (question, *answers) = f"{location}, line {number}", line.split("\t")
            if not answers or any(cell.strip() for cell in answers[1:]):
                raise InputError(
                    f"{place}: {len(answers)} tabs. In UnifiedQA's format, write the question, "
                    "one tab, and the answer."
                )
            yield Row({"question": question, "answer": answers[0]}, place, is_unifiedqa=True)


def _parquet(content: bytes, location: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        values = pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{location} is damaged Parquet ({error}). Export it again.") from None
    return numbered(values, location)
