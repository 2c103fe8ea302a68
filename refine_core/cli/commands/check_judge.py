"""`refine check-judge`."""

from typing import Annotated

import typer

from refine_core.audit import judge_check
from refine_core.audit.gates import check_gates
from refine_core.audit.metrics import catalog
from refine_core.audit.report.folder import open_output, write_judge_check
from refine_core.cli import reporting, sources
from refine_core.data.remarks import keeping_remarks
from refine_core.data.sources import load_preferences
from refine_core.errors import InputError
from refine_core.judges.prompts import Criterion


def check_judge(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Pairs with their better answer.")],
    output: reporting.ReportOutput,
    judge: reporting.JudgeModel = None,
    judge_endpoint: reporting.JudgeUrl = None,
    judge_keys: reporting.JudgeKeys = None,
    judge_cache: reporting.JudgeCache = None,
    criterion: Annotated[Criterion, typer.Option(help="What the labels rate.")] = "quality",
    gates: reporting.Gates = None,
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
    max_eval: Annotated[
        int | None, reporting.option("Row limit, by a seeded sample.", min=1)
    ] = None,
    engine: reporting.LocalEngine = "auto",
    trust_remote_code: reporting.RemoteCode = False,
) -> None:
    """Measure a judge against labelled pairs: agreement, order flips and unparsed replies."""
    check_gates(gates or [], catalog.JUDGE_CHECK)
    how = {"trust_remote_code": trust_remote_code, "engine": engine}
    if not (judging := reporting.judge_from(judge, judge_endpoint, judge_keys, judge_cache, **how)):
        raise InputError("Name the judge with --judge MODEL.")
    workspace = open_output(output, "judge", [file])
    source = sources.source_from(file, columns, ignored, encoding, decimal, sheet, skip_bad_rows)
    with keeping_remarks(aloud=True) as remarks:
        rows = load_preferences(source).sample(max_eval, 0)
    report, pairs = judge_check.check_judge(judging, criterion, rows, gates or [], rows.skipped)
    report.notes.extend(remarks)
    reporting.conclude(workspace, report, write_judge_check(workspace.folder, report, pairs))
