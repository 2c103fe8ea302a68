"""All checks of a job, each whatever the others have found."""

import logging
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from refine_core.audit.job import AuditedJob
from refine_core.config.job import Job
from refine_core.data.remarks import keeping_remarks
from refine_core.errors import StoppedError, TransientError
from refine_core.methods.registry import Part, parts_of, stages_of
from refine_core.runs import record
from refine_core.runs.checks import preflight
from refine_core.runs.checks.endpoints import check_endpoint, endpoints_to_ask
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.golds import check_golds, try_functions
from refine_core.runs.launch.child import spawned
from refine_core.runs.launch.failures import Failure
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.runs.redo import Redo
from refine_core.runs.stored import kept_stages
from refine_core.stages.base import Inputs, Stage
from refine_core.storage.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass
class Checked:
    workspace: Workspace | None = None
    hashes: dict[str, str] = field(default_factory=dict)
    kept: dict[str, StageRecord] = field(default_factory=dict)


def check_job(
    job: Job, output: str | Path | None, target: Target, found: Findings, sent: Job | None = None
) -> Checked:
    """Say what was found, and raise one error with every fault. Nothing is changed.

    If `found` has faults already, the job is only what was sound of a file.
    `sent` is the job with its files' addresses on a cluster, as its run records it.
    """
    checked, faults, is_whole = Checked(), found.faults, not found.faults.found
    stages, inputs, is_resumed = stages_of(job), None, False
    with faults.caught():
        preflight.check_ranks(job, target.ranks, target.only)
    with faults.caught():
        checked.workspace = Workspace.for_output(output) if output else None
    with faults.caught(), keeping_remarks() as remarks:
        inputs = preflight.check_inputs(job, target.is_here)
        checked.hashes = inputs.hashes
    found.warnings += remarks
    if checked.workspace and inputs and is_whole:
        with faults.caught():
            redo = Redo.of(target.redo, job)
            checked.kept = kept_stages(sent or job, inputs.hashes, checked.workspace, redo)
            is_resumed = target.when == "now" and _is_unchanged(job, checked, checked.workspace)
    if target.when == "now" and any(isinstance(each, TransientError) for each in faults.found):
        faults.raise_any()  # In an outage, further checks could make a passing fault look final.
    done = [name for name, stage in checked.kept.items() if stage.state == "done"]
    ahead = [s for s in stages if s.name not in done and target.only in (None, s.name)]
    if checked.workspace and not is_resumed:
        with faults.caught():
            checked.workspace.check_writable()
    # A run that has begun is not given up over a server that a later stage needs.
    of_servers = Findings() if is_resumed else found
    for key, endpoint in endpoints_to_ask(job, ahead, target, found).items():
        check_endpoint(key, endpoint, target, of_servers)
    if is_resumed:
        found.warnings += [*of_servers.warnings, *map(str, of_servers.faults.found)]
    elif ahead:
        found.lines += [f"{key}: {n:,} rows" for key, n in (inputs.rows if inputs else {}).items()]
        for part in parts_of(job) if inputs else ():
            _check_graded(part, inputs or Inputs(), target, found)
        _check_model(job, ahead, target, found)
    for line in found.lines if target.when != "now" else ():
        logger.info(line)
    for warning in dict.fromkeys(found.warnings):
        logger.warning(warning)
    faults.raise_any()
    return checked


def _check_graded(part: Part, inputs: Inputs, target: Target, found: Findings) -> None:
    job = part.job
    for key, problems in inputs.graded.items():
        if key.partition(".")[0] in {part.key(own).partition(".")[0] for own in ("data", "audit")}:
            check_golds(key, problems, job.scorer, inputs.learns_from_gold, found)
        if key == part.key("data.eval") and target.is_here and isinstance(job, AuditedJob):
            with found.faults.caught():
                try_functions(problems[0], job.scorer, job.audit.metrics)


def _is_unchanged(job: Job, checked: Checked, workspace: Workspace) -> bool:
    """Whether this very job has stored work, and passed its check for the stage that is open."""
    if not checked.kept or workspace.store.read(record.FILE) is None:
        return False
    stored = RunRecord.read(workspace)
    is_alike = stored.stored_job().model_copy(update={"output": job.output}) == job
    states = [stage.state for stage in stored.stages.values() if stage.state != "done"]
    return is_alike and stored.inputs == checked.hashes and states[:1] != ["pending"]


def _check_model(job: Job, ahead: Sequence[Stage[Any]], target: Target, found: Findings) -> None:
    """A runner stays without torch, whose memory it would hold for the whole run."""
    names = [stage.name for stage in ahead]
    if target.when != "now":
        from refine_core.runs.checks.model import check_model

        return check_model(job, names, target, found)
    logger.info("Checking the job")
    request = {"job": job.model_dump(mode="json"), "stages": names, "target": asdict(target)}
    with spawned("the model's check", "refine_core.runs.checks.model_process", request) as child:
        code, reply = child.process.wait(), child.reply()
    if code == -signal.SIGTERM:
        raise StoppedError
    if not reply:
        return found.warnings.append(f"The check of the model ended with status {code}.")
    found.warnings += reply["warnings"]
    for failure in reply["failures"]:
        found.faults.add(Failure(**failure).error())
    return None
