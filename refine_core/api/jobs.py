"""Loading and running a job from Python."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path, PurePath
from typing import Any

from refine_core.api.arguments import override_list, ranks, require_stage
from refine_core.api.dicts import PlainJob
from refine_core.api.result import Result, load_run
from refine_core.config.job import Job
from refine_core.errors import GateError, InputError
from refine_core.runs import runner
from refine_core.runs.checks.preflight import location_of
from refine_core.runs.jobs import loading
from refine_core.signals import saving_on_interrupt
from refine_core.storage.files import file_lock
from refine_core.storage.from_python import FOLDER, key_of_rows, with_texts
from refine_core.storage.workspace import Workspace

logger = logging.getLogger(__name__)

AnyJob = Job | Mapping[str, Any] | str | Path
_ORIGIN = "the job"


def load_job(path: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Read and validate a job file or a dict. Each override is `key=value`, as for `--set`.

    A dict's rows and functions are written to the job's output.
    """
    overrides = override_list(overrides)
    if isinstance(path, str | PurePath):
        return loading.load_job(path, overrides)
    if not isinstance(path, Mapping):
        raise InputError(f"A job is a dict or a file's path, and not a {type(path).__name__}.")
    plain = PlainJob(path)
    values = loading.with_overrides(plain.values, overrides, _ORIGIN)
    job = loading.parse_job(values, _ORIGIN)
    if not plain.files:
        return job
    store = (workspace := Workspace.for_output(location_of(job))).store
    workspace.check_writable()
    with nullcontext() if workspace.is_remote else file_lock(workspace.folder / FOLDER / ".lock"):
        for key, content in plain.files.items():
            # The same functions may now be on other lines.
            if not (key_of_rows(key) and store.list(key)):
                store.write(key, content)
    files = tuple(plain.files)
    placed = with_texts(values, lambda text: store.uri(text) if text.startswith(files) else text)
    return loading.parse_job(placed, _ORIGIN)


def run_job(
    job: AnyJob, *, stage: str | None = None, redo: str | None = None, nproc: int | None = None
) -> Path:
    """Run the job's stages or resume them, and return the run's folder.

    `stage` runs only that one. `redo` replaces that stage and those after it, and resumes when it
    is given again; as `STAGE:LABEL`, it starts over once for each label. `nproc` is the number of
    ranks on this machine. For an output on S3, the folder is a local copy with run.json and, once
    it is done, the audit. A failed gate raises `GateError`, after all is stored.
    """
    require_stage("stage", stage)
    require_stage("redo", redo)
    nproc, loaded = ranks(nproc), _loaded(job)
    try:
        with saving_on_interrupt():
            return runner.run_job(loaded, stage=stage, redo=redo, nproc=nproc)
    except InputError as error:
        if advised := re.search(r"--redo ([\w.]*\w)", str(error)):
            error.add_note(f"In Python, that is redo={advised[1]!r}.")
        raise


def train(
    job: AnyJob, *, redo: str | None = None, nproc: int | None = None, check: bool = True
) -> Result:
    """Run the job or resume it, and return its result.

    A failed gate raises `GateError`, whose `result` is the result. Without `check`, it is logged.
    """
    location = location_of(loaded := _loaded(job))
    try:
        run_job(loaded, redo=redo, nproc=nproc)
    except GateError as error:
        if check:
            error.result = load_run(location)
            error.add_note(f"The result is stored: load_run({str(location)!r}).")
            raise
        logger.warning(str(error))
    return load_run(location)


def _loaded(job: AnyJob) -> Job:
    return job if isinstance(job, Job) else load_job(job)
