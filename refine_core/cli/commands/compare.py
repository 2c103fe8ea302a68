"""`refine compare`."""

from typing import Annotated

import typer

from refine_core.audit import compare as comparing
from refine_core.audit.gates import check_gates
from refine_core.audit.report.folder import open_output, write_comparison
from refine_core.audit.report.schema import FILE
from refine_core.cli import reporting
from refine_core.methods.registry import migrate_report


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="An audit's or a run's output.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The one to measure against it.")],
    output: reporting.ReportOutput,
    gates: reporting.Gates = None,
    judge: reporting.JudgeModel = None,
    judge_endpoint: reporting.JudgeUrl = None,
    judge_keys: reporting.JudgeKeys = None,
    judge_cache: reporting.JudgeCache = None,
    max_probed: Annotated[
        int | None, reporting.option("Problems for the judge, by a seeded sample.", min=1)
    ] = None,
    engine: reporting.LocalEngine = "auto",
    trust_remote_code: reporting.RemoteCode = False,
) -> None:
    """Report the paired differences B minus A, and with a judge, whose answers it prefers."""
    how = {"trust_remote_code": trust_remote_code, "engine": engine}
    judging = reporting.judge_from(judge, judge_endpoint, judge_keys, judge_cache, **how)
    first, second = (comparing.Side.read(each, migrate_report) for each in (a, b))
    check_gates(gates or [], comparing.comparable(first, second), differences=True)
    workspace = open_output(
        output, "comparison", (f"{side.uri}/{FILE}" for side in (first, second))
    )
    done = comparing.compare(first, second, gates or [], judging, max_probed)
    reporting.conclude(workspace, done.report, write_comparison(workspace.folder, done))
