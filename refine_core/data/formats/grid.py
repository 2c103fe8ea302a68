"""Cells under a header, as CSV files and workbooks have them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from refine_core.data.columns.fields import is_blank
from refine_core.data.columns.names import FIELD_OF, KNOWN, plain_name
from refine_core.data.formats.rows import Origin, Row
from refine_core.data.remarks import remark
from refine_core.errors import InputError, excerpt

HEADER_WITHIN = 30
"""Rows that are not empty."""
_TOTAL = re.compile(
    r"(?i)[\s*]*(?:(?:grand|sub|overall)[ -]?)?(?:totals?|sum|average|avg|mean|overall"
    r"|gesamt|summe|totale?|totaal|итого|合计|总计|合計|합계)"
    r"(?: \w+| ?\(.*\))?[\s*:：]*"
)
_FIGURE = re.compile(r"[-−+($€£]*\d[\d.,\s]*(?:[eE][-+]?\d+)?[)%€]?|=\w+\(.*\)|-")


class Line(NamedTuple):
    number: int
    cells: Sequence[Any]
    fault: str | None = None

    @property
    def filled(self) -> list[Any]:
        return [cell for cell in self.cells if not is_blank(cell)]


def known_names(line: Line, origin: Origin) -> int:
    names = {plain_name(cell) for cell in line.filled if isinstance(cell, str) and len(cell) < 200}
    return len(names & KNOWN.union(map(plain_name, origin.source.columns.values())))


def find_header(lines: Sequence[Line], origin: Origin) -> Line:
    """The row with the most known names; without any, the first that has several cells.

    A later row must be wider, or hold only names: a row of data may have a few by chance.
    """
    header = next((line for line in lines if len(line.filled) > 1), lines[0])
    most = 0
    for line in lines:
        known, width = known_names(line, origin), len(line.filled)
        is_name_row = width > len(header.filled) or known == width >= min(2, len(header.filled))
        if known > most and (line == header or is_name_row or (not most and known > 1)):
            header, most = line, known
    # A title such as `Problem` is no header for the wider rows below it.
    wider = [x for x in lines if x.number > header.number and len(x.filled) > 1]
    if len(header.filled) == 1 and wider and known_names(wider[0], origin):
        return wider[0]
    return header


def note_titles(lines: Sequence[Line], header: Line, origin: Origin, unit: str) -> None:
    if above := [line for line in lines if line.number < header.number]:
        more = f" and {len(above) - 1} more" if len(above) > 1 else ""
        remark(
            f"{origin.name}: the header is in {unit} {header.number}. What stands above it is "
            f"left out: {excerpt(above[0].filled[0], 60)}{more}."
        )


def rows_under(
    header: Line,
    lines: Iterable[Line],
    origin: Origin,
    unit: str,
    separator: str = "",
    width: int = 0,
) -> Iterator[Row]:
    """With a `separator`, a row of more than `width` cells may have one that slipped.

    That holds for empty ones too, unless the last column is one that no row leaves empty.
    """
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header.cells]
    named = {name: place for place, name in enumerate(names) if name}
    if len(named) < len(header.filled):
        twice = next(name for place, name in enumerate(names) if name and named[name] != place)
        raise InputError(f"{origin.name}: the column {twice!r} is there twice. Rename one.")
    first, opening = min(named.values()), plain_name(next(iter(named)))
    del names[max(named.values()) + 1 :]
    may_end_empty = FIELD_OF.get(plain_name(names[-1])) not in ("question", "gold")

    def once(kind: str, place: str, message: str) -> None:
        origin.remark_once(kind, f"{place}: {message} So is any other such {kind}.")

    for line in lines:
        place, cells = f"{origin.name}, {unit} {line.number}", [*line.cells]
        if line.fault:
            yield Row({}, place, origin, line.fault)
            continue
        if not (filled := line.filled):
            continue
        if _is_name(filled[0], opening) and _repeats(filled, named):
            once("row", place, "this repeats the header, and is left out.")
            continue
        if _is_total(filled):
            once("total", place, f"{excerpt(filled[0])} sums up other rows, and is left out.")
            continue
        is_wide = len(cells) > width and may_end_empty
        if separator and (is_wide or not all(map(is_blank, cells[len(names) :]))):
            yield Row(
                {},
                place,
                origin,
                f"{len(cells)} cells under a header of {len(names)}. Give every column a name, "
                f"and quote cells that hold {separator!r}.",
            )
            continue
        cells += [""] * (len(names) - len(cells))
        values = {name: cells[place] for name, place in named.items()}
        # Unnamed columns before the first are an index, as pandas writes one.
        if len(cells) - first > len(named):
            unnamed = (x for n, x in enumerate(cells) if n > first and not any(names[n : n + 1]))
            if stray := [cell for cell in unnamed if not is_blank(cell)]:
                once("cell", place, f"{excerpt(stray[0])} is under no name, and is left out.")
        yield Row(values, place, origin)


def _is_total(cells: Sequence[Any]) -> bool:
    """A word such as `Total` among figures, of which one follows it."""
    if any(isinstance(cell, str) and len(cell) > 40 for cell in cells):
        return False
    texts = [str(cell).strip() for cell in cells]
    words = [text for text in texts if not _FIGURE.fullmatch(text)]
    return len(words) == 1 and words[0] != texts[-1] and bool(_TOTAL.fullmatch(words[0]))


def _is_name(cell: Any, name: str) -> bool:
    return isinstance(cell, str) and len(cell) < len(name) + 8 and plain_name(cell) == name


def _repeats(cells: Sequence[Any], names: Iterable[str]) -> bool:
    return len(cells) > 1 and [plain_name(str(c)) for c in cells] == [*map(plain_name, names)]
