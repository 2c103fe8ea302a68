"""Printing reports and tables."""

from collections.abc import Sequence

from refine_core.audit import tables
from refine_core.audit.report import Report
from refine_core.telemetry.progress import say


def show_report(report: Report, page: str) -> None:
    for table in filter(None, (tables.overview(report), tables.by_group(report))):
        print_rows([table.header, *table.rows])
        print()
    print(*tables.notes(report), sep="\n", flush=True)
    say(f"Report: {page}")


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
