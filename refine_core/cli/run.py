"""`refine run`."""

from typing import Annotated

import typer

from refine_core.audit.report import Report
from refine_core.cli.options import JobFile, Output, Overrides, Redo, job_from
from refine_core.cli.show import show_report
from refine_core.runs.runner import run_job


def run(
    job: JobFile,
    output: Output = None,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Run only this stage.")] = None,
    redo: Redo = None,
) -> None:
    """Run a job's stages, or resume them."""
    folder = run_job(job_from(job, overrides, output), stage=stage, redo=redo)
    if stage in (None, "audit"):
        show_report(Report.read(folder / "audit"), folder / "audit")
