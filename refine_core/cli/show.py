"""Printing a report."""

import logging

from refine_core.audit.report import tables
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import verdict_of
from refine_core.cli.rows import print_rows

logger = logging.getLogger(__name__)


def show_report(report: Report, page: str) -> None:
    kinds = (tables.overview, tables.confusion, tables.by_field, tables.by_group)
    found = [kind(report) for kind in kinds]
    found += [tables.hacking(stage, brief=True) for stage in report.hacking]
    found.append(tables.gains(report))
    for table in filter(None, found):
        print_rows([table.header, *table.rows])
        print()
    for names, reason in tables.missing(report):
        listed = ", ".join(names) if len(names) < 5 else f"{names[0]} and {len(names) - 1} more"
        print(f"{listed}: {reason}.")
    print(*report.notes, "", sep="\n")
    verdict = verdict_of(report)
    gates = [f"{'passed' if g.passed else 'FAILED'} {g.gate}: {g.reason}." for g in report.gates]
    print(verdict.headline, *gates, *verdict.points, sep="\n  ", flush=True)
    for warning in report.warnings:
        logger.warning(warning)
    logger.info(f"Report: {page}")
