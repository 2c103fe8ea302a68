"""`refine check`."""

import logging

import yaml

from refine_core.cli.options import JobFile, Nproc, Output, Overrides, Redo, overrides_of
from refine_core.config.job import Job
from refine_core.methods.registry import stages_of
from refine_core.runs.checks.checkup import check_job
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.preflight import check_stage_names, location_of
from refine_core.runs.jobs.loading import salvage_job
from refine_core.runs.redo import stage_of

logger = logging.getLogger(__name__)


def check(
    job: JobFile,
    output: Output = None,
    overrides: Overrides = None,
    redo: Redo = None,
    nproc: Nproc = None,
) -> None:
    """Find what would fail later, without training, and print the job with every default."""
    found = Findings()
    if not (loaded := salvage_job(job, overrides_of(overrides, output), found.faults)):
        logger.info("The data and the model can be checked once the job loads.")
        return found.faults.raise_any()
    check_stage_names(loaded, stage_of(redo))
    checked = check_job(loaded, location_of(loaded), _target(loaded, nproc, redo), found)
    resolved, kept = loaded.model_dump(mode="json"), checked.kept
    print(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True), end="", flush=True)
    names = [stage.name for stage in stages_of(loaded)]
    states = (f"{name} ({kept[name].state})" if name in kept else name for name in names)
    assert checked.workspace
    logger.info(f"Stages: {', '.join(states)}\nOutput: {checked.workspace.store.uri()}")
    return logger.info("No problem stops this job.")


def _target(job: Job, nproc: int | None, redo: str | None) -> Target:
    """A job that asks for GPUs or nodes is checked against those, unless --nproc is given."""
    nodes, gpus = job.resources.nodes, job.resources.gpus_per_node
    if nproc or (nodes, gpus) == (1, 0):
        return Target("later", nproc or 1, nproc or 1, redo=redo)
    return Target("on a cluster", nodes * max(1, gpus), max(1, gpus), gpus, redo=redo)
