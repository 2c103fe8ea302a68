"""What can be checked, and hashed, before any stage starts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from refine_core.audit.job import AuditedJob
from refine_core.audit.settings import Audit
from refine_core.config.job import CODE, Job
from refine_core.config.sections import sections_of
from refine_core.config.tools import ToolUse
from refine_core.config.training import Lora
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.formats.readers import read_text
from refine_core.errors import Faults, InputError, missing_extra, suggest
from refine_core.methods.registry import parts_of, stages_of
from refine_core.models.adapters import adapter_digest
from refine_core.models.names import check_engine, folder_digest
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.tools.toolbox import check_tools
from refine_core.runs.record import OWN_TRAINING
from refine_core.sandbox.run import require_sandbox
from refine_core.stages.base import Inputs
from refine_core.stages.hacking import check_hacking_gates
from refine_core.storage.files import sha256
from refine_core.storage.mirror import is_s3
from refine_core.training.backends.zero_config import Zero
from refine_core.user_code.functions import (
    UserFunction,
    code_digest,
    imported_files,
    is_own,
    load_named,
)


def location_of(job: Job) -> str | Path:
    return job.output or Path("runs") / job.name


def check_stage_names(job: Job, *asked: str | None) -> None:
    names = [stage.name for stage in stages_of(job)]
    for name in asked:
        if name is not None and name not in names:
            raise InputError(f"This job has no stage {name!r}. {suggest(name, names)}")


def check_ranks(job: Job, ranks: int, only: str | None = None) -> None:
    faults = Faults()
    for stage in stages_of(job):
        if only in (None, stage.name) and stage.settings:
            with faults.caught():
                stage.settings.micro_batch(ranks, stage.name)
    faults.raise_any()


def check_inputs(job: Job, runs_here: bool = True) -> Inputs:
    """Load the job's data, and hash every file that its result depends on.

    If it runs elsewhere, this machine needs neither its packages nor a model that is on S3.
    """
    faults, hashes = Faults(), {}
    if runs_here:
        with faults.caught():
            check_engine(job.engine, job.model)
        uses = (section for _, section in sections_of(job) if isinstance(section, ToolUse))
        scorers = [part.job.scorer for part in parts_of(job)]
        if CODE_SCORER in scorers or any(use.needs_sandbox for use in uses):
            with faults.caught():
                require_sandbox()
        if job.deepspeed and find_spec("deepspeed") is None:
            faults.add(missing_extra("deepspeed", "The job's `deepspeed`"))
        if not all(map(find_spec, job.report_to)):
            faults.add(missing_extra("trackers", "The job's `report_to`"))
    with faults.caught():
        own_training = Zero.load(job.deepspeed).own_training if job.deepspeed else ""
        hashes[OWN_TRAINING] = own_training and _digest(own_training)
    with faults.caught():
        if (runs_here or not is_s3(job.model)) and (files := folder_digest(job.model)):
            hashes["model"] = files
    for key, digest in file_digests(job).items():
        with faults.caught():
            hashes[key] = digest()
    inputs, stages = Inputs(), {stage.name: stage for stage in stages_of(job)}
    for part in parts_of(job):
        with faults.caught():
            for name in part.stages:
                inputs |= stages[name].inputs()
            if isinstance(part.job, AuditedJob):
                check_hacking_gates(part.job, stages_of(part.job))
    faults.raise_any()
    return replace(inputs, hashes=inputs.hashes | hashes | import_digests(job))


def file_digests(job: Job) -> dict[str, Callable[[], str]]:
    """How to hash the small files that any method may name, by their key."""
    found: dict[str, Callable[[], str]] = {}
    for above, section in sections_of(job):
        values, within = dict(section), f"{above}." * bool(above)
        if section is job or "kind" in values:  # A pipeline's entry has these keys too.
            if (template := values.get("chat_template")) and template != "chatml":
                found[f"{within}chat_template"] = partial(_text_digest, template)
            if is_own(scorer := values.get("scorer") or ""):
                found[f"{within}scorer"] = partial(_code_digest, [scorer], "scorer")
        if isinstance(section, Audit) and section.metrics:
            found[f"{within}metrics"] = partial(_code_digest, section.metrics, "metric")
        if isinstance(section, Lora) and section.adapter:
            found[f"{within}adapter"] = partial(adapter_digest, section.adapter)
        for key in ("tools", "environment"):
            if isinstance(section, ToolUse) and getattr(section, key):
                found[f"{above}.{key}"] = partial(check_tools, section, key)
    return found


def import_digests(job: Job) -> dict[str, str]:
    """The hash of each module of the user's own that the job's code imports, as `KEY (MODULE)`.

    Each has a key of its own, and only keys that both sides have are compared. So a run that
    recorded none resumes, and so does one whose pod has installed what a laptop has as source.
    """
    found: dict[str, str] = {}
    for key, spec in _own_code(job):
        load_named(spec, "code")  # It may add to `sys.path`.
        found |= {f"{key} ({name})": sha256(path) for name, path in imported_files(spec).items()}
    return found


def _own_code(job: Job) -> Iterator[tuple[str, str]]:
    for above, section in sections_of(job):
        if isinstance(section, RewardSpec) and is_own(section.function or ""):
            yield above, str(section.function)
        for name, value in section:
            if CODE in type(section).model_fields[name].metadata:
                key = f"{above}.{name}".removeprefix(".")
                several = isinstance(value, list)
                specs = {f"{key}.{i}": x for i, x in enumerate(value)} if several else {key: value}
                yield from (item for item in specs.items() if is_own(item[1] or ""))


def _code_digest(specs: Sequence[str], role: str) -> str:
    """Loading them also finds what would fail later."""
    for spec in specs:
        UserFunction(spec, role)
    return code_digest(specs)


def _text_digest(location: str) -> str:
    return _digest(read_text(location))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
