"""xlsx workbooks. A cell becomes the text that a CSV export would hold, but is never rounded."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import chain, islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from refine_core.config import limits
from refine_core.data.formats import grid
from refine_core.data.formats.grid import Line
from refine_core.data.formats.rows import Origin, Row, option
from refine_core.data.remarks import remark
from refine_core.errors import InputError, suggest

_EXCEL_ROWS = 2**20
_SMALL_BYTES = 2**24
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^]]*]')


def workbook_rows(stream: IO[bytes], origin: Origin) -> Iterator[Row]:
    with _explained(origin):
        _check_size(stream, origin)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    with closing(book):
        origin.is_table = True
        sheet = _choose([*book.worksheets], origin)
        origin.form.append(f"a workbook, sheet {sheet.title!r}")
        lines = _lines(sheet, origin)
        if start := [*islice(lines, grid.HEADER_WITHIN)]:
            header = grid.find_header(start, origin)
            grid.note_titles(start, header, origin, "row")
            below = chain((line for line in start if line.number > header.number), lines)
            yield from grid.rows_under(header, below, origin, "row")


@contextmanager
def _explained(origin: Origin) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and other parts that it skips.
            yield
    except InputError:
        raise
    except Exception as error:  # The library has no common base class for its errors.
        raise InputError(
            f"{origin.name} is no xlsx workbook, or a damaged one ({str(error)[:200]}). "
            "Unpack it if it is an archive, or else save it again as xlsx or CSV."
        ) from None


def _check_size(stream: IO[bytes], origin: Origin) -> None:
    """The library would hold a cell of any size, and all shared texts, in memory."""
    with zipfile.ZipFile(stream) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        unpacked = sum(part.file_size for part in parts)
        if unpacked > max(_SMALL_BYTES, limits.WORKBOOK_GROWTH * stream.seek(0, 2)):
            raise InputError(
                f"{origin.name} unpacks to {unpacked / 1e6:,.0f} MB, more than the limit of "
                f"{limits.WORKBOOK_GROWTH} times its size. Save it as CSV."
            )
        for part in (part for part in parts if part.file_size > limits.ROW_CHARACTERS):
            with archive.open(part) as content:
                run = 0
                while piece := content.read(2**16):
                    run = 0 if b"<" in piece else run + len(piece)
                    if run > limits.ROW_CHARACTERS:
                        raise InputError(f"{origin.name}: {limits.TOO_LONG}")


def _choose(sheets: list[Any], origin: Origin) -> Any:
    """The one that is named, or else the only one with known columns, or with anything."""
    titles = {sheet.title: sheet for sheet in sheets}
    if not sheets:
        raise InputError(f"{origin.name} has no sheet of cells. Name another file.")
    if wanted := origin.source.sheet:
        if wanted not in titles:
            raise InputError(f"{origin.name} has no sheet {wanted!r}. {suggest(wanted, titles)}")
        return titles[wanted]
    known = {}
    for title, sheet in titles.items():
        if start := [*islice(_lines(sheet, origin), grid.HEADER_WITHIN)]:
            header = grid.find_header(start, origin)
            known[title] = (len(header.filled) > 1, min(2, grid.known_names(header, origin)))
    likely = [title for title in known if known[title] == max(known.values())]
    if len(likely) > 1:
        raise InputError(
            f"{origin.name}: the sheets {', '.join(map(repr, likely))} could each hold the rows. "
            f"Choose one with {option(origin.source, f'sheet {likely[0]}')}."
        )
    if others := [title for title in known if title not in likely]:
        remark(f"{origin.name}: the sheet {likely[0]!r} is read, and not {', '.join(others)}.")
    return titles[likely[0]] if likely else sheets[0]


def _lines(sheet: Any, origin: Origin) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs state them wrongly, and rows would be lost.
    rows = sheet.iter_rows()
    for number in range(1, _EXCEL_ROWS + 2):
        with _explained(origin):
            if (cells := next(rows, None)) is None:
                return
            line = Line(number, [*map(_value, cells)])
        if sum(len(cell) for cell in line.cells if isinstance(cell, str)) > limits.ROW_CHARACTERS:
            raise InputError(f"{origin.name}, row {number}: {limits.TOO_LONG}")
        if line.filled:
            yield line
    raise InputError(f"{origin.name} has more rows than a workbook can. Save it as CSV.")


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    return _number(value, cell.number_format) if isinstance(value, int | float) else value


def _number(value: float, pattern: str) -> str:
    """Typing 50% or 0 1/2 stores 0.5 and a format, and 007 is often kept by one."""
    pattern = _LITERALS.sub("", pattern or "").partition(";")[0]
    if "%" in pattern:
        return f"{value * 100:.15g}%"
    if "?/" in pattern and float(near := Fraction(value).limit_denominator(1000)):
        return str(near) if abs(near - value) < 1e-12 else f"{value:.15g}"
    if value == int(value) and abs(value) < 1e21:
        return str(int(value)).zfill(len(pattern) if re.fullmatch("0+", pattern) else 0)
    return f"{value:.15g}"  # A spreadsheet's own precision, which hides the error in 0.1 + 0.2.
