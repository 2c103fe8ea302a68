"""What can be checked, and hashed, before any stage starts."""

import hashlib
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from refine_core.config import Job
from refine_core.data.readers import read_text
from refine_core.errors import InputError, missing_extra, suggest
from refine_core.inference.names import check_engine, folder_digest
from refine_core.methods.base import Inputs
from refine_core.methods.registry import METHODS
from refine_core.runs.record import OWN_TRAINING
from refine_core.storage.mirror import is_s3
from refine_core.storage.workspace import Workspace
from refine_core.training.settings import Training
from refine_core.training.zero_config import Zero


def location_of(job: Job) -> str | Path:
    return job.output or Path("runs") / job.name


def check_stage_names(job: Job, *asked: str | None) -> None:
    names = [stage.name for stage in METHODS[job.method].stages(job)]
    for name in asked:
        if name is not None and name not in names:
            raise InputError(f"This job has no stage {name!r}. {suggest(name, names)}")


def check_ranks(job: Job, ranks: int, only: str | None = None) -> None:
    for stage in METHODS[job.method].stages(job):
        if only in (None, stage.name) and isinstance(own := getattr(job, stage.name), Training):
            own.micro_batch(ranks, stage.name)


def check_inputs(job: Job, runs_here: bool = True) -> Inputs:
    """Load the job's data, and hash every file that its result depends on.

    If it runs elsewhere, this machine needs neither its packages nor a model that is on S3.
    """
    if runs_here:
        check_engine(job.engine, job.model)
        if job.deepspeed and find_spec("deepspeed") is None:
            raise missing_extra("deepspeed", "The job's `deepspeed`")
    own_training = Zero.load(job.deepspeed).own_training if job.deepspeed else ""
    hashes = {OWN_TRAINING: own_training and _digest(own_training)}
    if is_s3(job.model) and not runs_here:
        if Workspace.at(job.model).store.read("config.json") is None:
            raise InputError(f"There is no model at {job.model}. In a run, use <stage>/model.")
    elif files := folder_digest(job.model):
        hashes["model"] = files
    if job.chat_template not in (None, "chatml"):
        hashes["chat_template"] = _digest(read_text(job.chat_template))
    inputs = METHODS[job.method].inputs(job)
    return replace(inputs, hashes=inputs.hashes | hashes)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
