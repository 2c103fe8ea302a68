"""Rows as records, one by one, with the bad rows named and counted."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from refine_core.config.job import Source
from refine_core.data.columns.fields import Fields, check_field_names, is_blank
from refine_core.data.formats.rows import Row, UnclearError, option
from refine_core.data.layouts.eval_logs import plain_rows
from refine_core.data.remarks import remark
from refine_core.errors import InputError

T = TypeVar("T")
Layout = Callable[[Fields, int], T | list[T]]
"""Reads a row, given its number. A list stands for any number of records.

One that has to see all rows first also has a method `rest`, which gives its last records.
"""

MOST_NAMED = 10


class LeftOut(Exception):
    """A sound row that is not to be learnt from. The message goes on from `3 rows`."""


class Parser:
    """Reads the rows of one source."""

    def __init__(self, source: Source, counts_all: bool = False, scorer: str = "auto") -> None:
        """Without `counts_all`, it stops after the first few bad rows, unless they are skipped."""
        check_field_names(source.columns)
        self._source, self._goes_on = source, counts_all or source.skip_bad_rows
        self._scorer = scorer
        self.rows = self.bad = self.records = 0
        self.faults: list[str] = []
        """Of the first bad rows."""
        self.left_out: dict[str, list[str]] = {}
        """Where such rows are, by the reason."""

    def read(self, rows: Iterable[Row], layout: Layout[T]) -> Iterator[tuple[Fields, T]]:
        fields = None
        for row in plain_rows(rows):
            if not row.fault and all(map(is_blank, row.values.values())):
                continue
            self.rows += 1
            try:
                if row.fault:
                    raise InputError(f"{row.place}: {row.fault}")
                found = layout(fields := Fields(row, self._scorer), self.rows)
            except LeftOut as reason:
                self.left_out.setdefault(str(reason), []).append(row.place.rpartition(", ")[2])
                continue
            except UnclearError:
                raise
            except InputError as error:
                self.bad += 1
                self.faults += [str(error)] * (self.bad <= MOST_NAMED)
                if self.bad == MOST_NAMED and not self._goes_on:
                    return
                continue
            for record in found if isinstance(found, list) else [found]:
                self.records += 1
                yield fields, record
        for record in getattr(layout, "rest", list)():
            assert fields
            self.records += 1
            yield fields, record

    def conclude(self) -> None:
        """Raise for bad rows, or say how many were skipped."""
        path = self._source.path
        if self.bad and self.bad == self.rows:  # The file as a whole is at fault.
            raise InputError(self.faults[0])
        if self.bad and not self._source.skip_bad_rows:
            unchecked = "Later rows were not checked. " if self.bad == MOST_NAMED else ""
            how = option(self._source, "skip-bad-rows", "skip_bad_rows: true")
            skipping = f"To go on without bad rows, give {how}."
            raise InputError("\n".join([*self.faults, unchecked + skipping]))
        self.note_left_out()
        if self.bad:
            remark(
                f"{path}: {self.bad:,} of {self.rows:,} rows are bad, and skipped. "
                f"The first: {self.faults[0]}"
            )
        if not self.rows:
            raise InputError(f"{path} has no rows. Add some, or name another file.")
        if not self.records:
            raise InputError(f"{path} has no row that can be used. Give another source.")

    def note_left_out(self) -> None:
        for reason, places in self.left_out.items():
            remark(f"{self._source.path}: {len(places):,} rows {reason}, first {places[0]}.")
