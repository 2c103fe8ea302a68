"""`refine run`."""

from typing import Annotated

import typer

from refine_core.audit.report.schema import Report
from refine_core.cli.options import JobFile, Nproc, Output, Overrides, Redo, overrides_of
from refine_core.cli.show import show_report
from refine_core.config.job import Job
from refine_core.errors import GateError
from refine_core.methods.registry import migrate_report
from refine_core.runs.checks.checkup import check_job
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.preflight import location_of
from refine_core.runs.jobs.loading import salvage_job
from refine_core.runs.launch.placement import Placement
from refine_core.runs.runner import refusing, run_job
from refine_core.stages.base import is_own_audit
from refine_core.storage.workspace import Workspace


def run(
    job: JobFile,
    output: Output = None,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Run only this stage.")] = None,
    redo: Redo = None,
    nproc: Nproc = None,
) -> None:
    """Run a job's stages, or resume them."""
    found = Findings()
    loaded = salvage_job(job, overrides_of(overrides, output), found.faults)
    if found.faults.found:
        with refusing(loaded.name if loaded else str(job)):
            if loaded:  # The rest may have faults too.
                check_job(loaded, location_of(loaded), Target("now", nproc or 1, nproc or 1), found)
            found.faults.raise_any()
    assert loaded
    try:
        run_job(loaded, stage=stage, redo=redo, nproc=nproc)
    except GateError as error:
        _show(loaded, error.stage)
        raise
    if stage in (None, "audit") or is_own_audit(stage or ""):
        _show(loaded, stage or "audit")


def _show(job: Job, audit: str) -> None:
    if Placement.find(1).node == 0:
        workspace = Workspace.at(location_of(job))
        report = Report.read(workspace.folder / audit, migrate_report)
        show_report(report, workspace.store.uri(f"{audit}/report.html"))
