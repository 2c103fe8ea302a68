"""CSV and TSV with any usual separator, and UnifiedQA's TSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from refine_core.config import limits
from refine_core.data.formats import grid
from refine_core.data.formats.grid import Line
from refine_core.data.formats.rows import Origin, Row
from refine_core.errors import InputError

UNIFIEDQA = re.compile(r"\\n *\([Aa]\)")
"""Where the choices begin in that format. Its separator is a backslash and an n."""
_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_STATED = re.compile(r'"?sep=([^\w\s"]|\t)"?\s*', re.IGNORECASE)
_SAMPLE_CHARACTERS = 200_000


def table_rows(lines: Iterator[str], origin: Origin) -> Iterator[Row]:
    csv.field_size_limit(max(limits.ROW_CHARACTERS + 1, csv.field_size_limit()))
    start, size = list[str](), 0
    for line in lines:
        start.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    if _is_unifiedqa([*islice(filter(str.strip, start), 2), "", ""]):
        yield from _unifiedqa(chain(start, lines), origin)
        return
    separators = [*_SEPARATORS]
    if start and (stated := _STATED.fullmatch(start[0])):  # Excel's own hint.
        separators, start[0] = [stated[1]], "\n"
    if not (samples := {s: own for s in separators if (own := _sample(start, s))}):
        return
    separator = max(samples, key=lambda each: _fit(samples[each], origin))
    header = grid.find_header(samples[separator], origin)
    grid.note_titles(samples[separator], header, origin, "line")
    origin.is_table, origin.has_semicolons = True, separator == ";"
    origin.form.insert(0, f"a table with {_SEPARATORS.get(separator, separator)}")
    rest = chain(start[header.number - 1 :], lines)
    split = _split(rest, separator, header.number, len(header.cells), origin)
    next(split)
    width = _usual_width(start[header.number - 1 :], separator)
    yield from grid.rows_under(header, split, origin, "line", separator, width)


def _usual_width(start: list[str], separator: str) -> int:
    """That of the header, or of all rows if their writer ends each with a separator."""
    header, *rows = _sample(start, separator, trims=False)
    # A comma in a sentence has a space after it.
    has_prose = any(cell.startswith(" ") for row in rows for cell in row.cells[1:])
    least = min(len(row.cells) for row in rows) if len(rows) > 1 and not has_prose else 0
    return max(len(header.cells), least)


def _sample(start: list[str], separator: str, trims: bool = True) -> list[Line]:
    reader, found, number = csv.reader(start, delimiter=separator, skipinitialspace=trims), [], 1
    with suppress(csv.Error):
        for cells in reader:
            if (line := Line(number, cells)).filled:
                found.append(line)
            if len(found) == grid.HEADER_WITHIN:
                break
            number = reader.line_num + 1
    return found


def _fit(sample: list[Line], origin: Origin) -> tuple[int, int, int]:
    header = grid.find_header(sample, origin)
    width = len(header.cells)
    alike = sum(len(line.cells) == width > 1 for line in sample)
    return grid.known_names(header, origin), alike, width


def _split(
    lines: Iterable[str], separator: str, number: int, width: int, origin: Origin
) -> Iterator[Line]:
    own = list[str]()

    def bounded() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if own else 0)
            if size > limits.ROW_CHARACTERS + 1:
                raise InputError(
                    f"{origin.name}, line {number}: a quote may be unclosed, or else "
                    + limits.TOO_LONG
                )
            own.append(line)
            yield line

    reader = csv.reader(bounded(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            yield Line(number, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            fault = f'broken quoting ({error}). Write " as "" in a quoted cell.'
            if len(own) > 1:  # Nothing tells which of these lines were rows of their own.
                raise InputError(f"{origin.name}, line {number}: {fault}") from None
            # Many programs write tabs with no quoting, so a cell may open with a quotation.
            cells = own[0].removesuffix("\n").split("\t")
            is_plain = separator == "\t" and len(cells) == width
            yield Line(number, cells) if is_plain else Line(number, [], fault)
        number += len(own)
        own.clear()


def _is_unifiedqa(lines: list[str]) -> bool:
    """By its first line. If that is faulty, but no header, the next one tells."""
    first, second = (UNIFIEDQA.search(line.rpartition("\t")[0]) for line in lines[:2])
    return bool(first or (second and "\\n" in lines[0]))


def _unifiedqa(lines: Iterable[str], origin: Origin) -> Iterator[Row]:
    """It has no header and no quoting."""
    origin.is_unifiedqa = True
    origin.form.insert(0, "lines with a tab")
    for number, line in enumerate(lines, start=1):
        if line.strip():
            question, *answers = line.removesuffix("\n").split("\t")
            place = f"{origin.name}, line {number}"
            if answers and not any(cell.strip() for cell in answers[1:]):
                yield Row({"question": question, "answer": answers[0]}, place, origin)
            else:
                fix = "In UnifiedQA's format, write the question, one tab, and the answer."
                yield Row({}, place, origin, f"{len(answers)} tabs. {fix}")
