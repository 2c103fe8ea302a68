"""Printing a report."""

from refine_core.audit import tables
from refine_core.audit.report import Report
from refine_core.telemetry.progress import say


def show_report(report: Report, page: str) -> None:
    for table in filter(None, (tables.overview(report), tables.by_group(report))):
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print()
    print(*tables.notes(report), sep="\n", flush=True)
    say(f"Report: {page}")
