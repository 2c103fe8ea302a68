"""The checks that need a model's config and tokenizer. No weights are loaded."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from refine_core.audit.job import AuditedJob
from refine_core.config.job import MODEL, Job
from refine_core.config.reward_model import RewardTraining
from refine_core.config.sections import sections_of
from refine_core.config.training import Training
from refine_core.data.remarks import keeping_remarks
from refine_core.errors import InputError, RefineError
from refine_core.generation.chat import Chat
from refine_core.generation.loading import load_chat
from refine_core.generation.reply_format import QUESTION
from refine_core.methods.registry import parts_of, stages_of
from refine_core.models.classifier import empty_classifier
from refine_core.models.loading import ModelSpec, empty_model
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.runs.checks.endpoints import shares_a_key, used_by
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.resources import check_gpus, check_memory
from refine_core.stages.dry_run import DryRun
from refine_core.storage.hub import ADAPTER_CONFIG
from refine_core.storage.mirror import is_s3
from refine_core.storage.store import inside
from refine_core.storage.workspace import Workspace

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


def check_model(job: Job, stages: Sequence[str], target: Target, found: Findings) -> None:
    with _part(found, "the GPUs"):
        check_gpus(target)
    for part in parts_of(job):
        if ahead := [stage.name for name, stage in part.stages.items() if name in stages]:
            talking = [own.model for own in used_by(part, stages).values() if not own.url]
            _check_others(part.job, ahead, talking, own := Findings())
            _check_job(part.job, ahead, target, own, not shares_a_key(job))
            found.lines += map(part.reworded, own.lines)
            found.warnings += map(part.reworded, own.warnings)
            for fault in own.faults.reworded(part.reworded).found:
                found.faults.add(fault)


def _check_job(
    job: Job, stages: Sequence[str], target: Target, found: Findings, may_ask: bool
) -> None:
    with _part(found, "the model"), _without_weights(job, target) as own, keeping_remarks():
        spec = ModelSpec.of(own, own.model, isinstance(job, AuditedJob) and job.six_blocks)
        if job.engine == "vllm" and spec.is_seq2seq:
            cause = f"vLLM cannot run {job.model}, an encoder-decoder model."
            found.faults.add(InputError(f"engine: {cause} Set it to transformers."))
        dry_run = DryRun(own, spec, chat := load_chat(spec), stages)
        if QUESTION["content"] not in chat.render([QUESTION]):
            cause = "it does not write out the user's turn. Name a Jinja template, or `chatml`."
            raise InputError(f"chat_template: {cause}")
        if (folder := Path(job.model).expanduser()).is_dir() and not any(
            path.name.endswith(_WEIGHTS) for path in folder.iterdir()
        ):
            cause = "has no weights. Copy its .safetensors files too."
            found.faults.add(InputError(f"The model folder {job.model} {cause}"))
        # A run calls the user's code in its first step anyway.
        dry_run.calls_rewards, dry_run.may_ask_servers = target.when != "now", may_ask
        ahead = [stage for stage in stages_of(own) if stage.name in stages]
        with _part(found, "the rows"):
            for give_rows in dict.fromkeys(stage.dry_run for stage in ahead if stage.dry_run):
                give_rows(dry_run)
        found.lines += dry_run.lines
        found.warnings += dry_run.warnings
        for fault in dry_run.faults.found:
            found.faults.add(fault)
        for name, how in ((stage.name, stage.settings) for stage in ahead if stage.settings):
            with _part(found, f"the stage {name}"):
                check_memory(job, name, how, spec, dry_run.tokens.get(name), target, found)
                _check_training(own, name, how, spec, chat, target)
        found.lines += filter(None, [dry_run.example])


@contextmanager
def _part(found: Findings, what: str) -> Iterator[None]:
    """A model of an unusual kind may defeat a check, and still train."""
    try:
        yield
    except RefineError as error:
        found.faults.add(error)
    except Exception as error:
        found.warnings.append(f"Cannot check {what}: {type(error).__name__}: {error}")


def _check_training(
    job: Job, stage: str, how: Training, spec: ModelSpec, chat: Chat, target: Target
) -> None:
    """What a training stage would refuse as it starts, which may be hours into the run."""
    if (name := getattr(how, "model", None)) and name not in type(job).model_fields:
        if is_s3(name):
            return
        chat = load_chat(spec := ModelSpec.of(job, name))
    chat.require_trainable()
    if how.lora:
        from refine_core.models.lora import with_adapters

        may_colocate = job.engine == "vllm" or (job.engine == "auto" and target.gpus > 0)
        colocates = spec.on_vllm if target.is_here else may_colocate and not spec.is_seq2seq
        model = (empty_classifier if isinstance(how, RewardTraining) else empty_model)(spec)
        with torch.device("meta"):
            with_adapters(model, how, stage, colocates)


def _check_others(job: Job, stages: Sequence[str], talking: Sequence[str], found: Findings) -> None:
    """A teacher, a judge, a critic or a reward model that a later stage would load."""
    others: list[Any] = []
    for key, section in sections_of(job):
        is_marked = MODEL in getattr(type(section).model_fields.get("model"), "metadata", ())
        if key.partition(".")[0] in stages and (is_marked or isinstance(section, RewardSpec)):
            others.append(dict(section)["model"])
    for name in dict.fromkeys([*talking, *filter(None, others)]):
        if not is_s3(name) and name not in type(job).model_fields:
            with _part(found, name):
                spec = ModelSpec(name, trust_remote_code=job.trust_remote_code)
                _ = load_chat(spec) if name in talking else spec.config


@contextmanager
def _without_weights(job: Job, target: Target) -> Iterator[Job]:
    """A model on S3 that trains elsewhere is not worth its whole download."""
    if target.is_here or not is_s3(job.model):
        yield job
        return
    store = Workspace.at(job.model).store
    with tempfile.TemporaryDirectory() as folder:
        for key in store.list(""):
            if not key.endswith(_WEIGHTS):
                store.download(key, inside(Path(folder), key))
        if not any(Path(folder, name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise InputError(f"There is no model at {job.model}. In a run, use <stage>/model.")
        yield job.model_copy(update={"model": folder})
