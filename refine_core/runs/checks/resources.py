"""Whether the GPUs and the memory suffice."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from refine_core.config.job import Job
from refine_core.config.training import Lora, Online, Training
from refine_core.errors import InputError, suggest
from refine_core.generation.loading import load_chat
from refine_core.models.adapters import Adapter, adapter_digest
from refine_core.models.gpu_faults import require_given_gpus
from refine_core.models.loading import ModelSpec, empty_model
from refine_core.models.lora import fitting
from refine_core.models.merging import shapes_in
from refine_core.models.quantization import require_4_bits
from refine_core.runs.checks.findings import Findings, Target
from refine_core.storage.hub import is_hub_name
from refine_core.storage.mirror import is_s3
from refine_core.storage.workspace import Workspace
from refine_core.training.backends.zero_config import Zero
from refine_core.training.memory import GB, Machine, Shape, estimate
from refine_core.training.origin import ADAPTER, MODEL
from refine_core.training.origin import FILE as ORIGIN

_ASSUMED_GPU = 80 * GB
_OFFLOADS = ("offload_optimizer", "offload_param")
_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_gpus(target: Target) -> None:
    if target.is_here:
        require_given_gpus()
    if target.is_here and 0 < (count := torch.cuda.device_count()) < target.per_node:
        raise InputError(f"This machine has {count} GPUs, too few for its ranks. Lower --nproc.")


def check_memory(
    job: Job,
    stage: str,
    how: Training,
    spec: ModelSpec,
    tokens: int | None,
    target: Target,
    found: Findings,
) -> None:
    """Only what is certain to be too much is a fault. No estimate keeps a run from trying."""
    if how.lora and how.lora.load_in_4bit:
        require_4_bits(job, stage, target.is_here)
    shape = _shape(spec, how.lora, stage, found)
    if tokens is None:
        return None
    room, whose, is_known = _room(job, target)
    on_gpu = torch.cuda.is_available() if target.is_here else target.gpus > 0
    zero = Zero.load(job.deepspeed) if job.deepspeed else None
    vllm = 0.0
    if isinstance(how, Online) and how.vllm_mode == "colocate" and on_gpu and room:
        is_used = spec.on_vllm if target.is_here else job.engine != "transformers"
        share = 0.01 if how.vllm_enable_sleep_mode else how.vllm_gpu_memory_utilization
        vllm = share * room * (is_used and not spec.is_seq2seq)
    bf16 = job.precision != "fp32" if on_gpu and not target.is_here else spec.bf16
    own = zero.config["zero_optimization"] if zero and on_gpu else {}
    offloaded = [key for key in _OFFLOADS if (own.get(key) or {}).get("device", "none") != "none"]
    machine = Machine(target.ranks, bf16, zero.stage if zero else 0, offloaded, vllm, job.fsdp)
    needed = estimate(shape, how, machine, how.micro_batch(target.ranks, stage), tokens)
    line = f"{stage}: about {needed.total / GB:,.1f} GB of memory for each rank"
    if room is None:
        return found.lines.append(line)
    line += f", of {room / GB:,.1f} GB {whose}"
    if needed.certain > room:
        smaller = "lora.load_in_4bit" if how.lora and not how.lora.load_in_4bit else "lora"
        message = (
            f"{line}. Weights, gradients and the optimiser alone take {needed.certain / GB:,.1f} "
            f"GB. Use {stage}.{smaller}, a smaller model, or `fsdp: true` or `deepspeed: zero3` "
            "on more GPUs."
        )
        return (
            found.faults.add(InputError(message))
            if is_known and target.when != "now"
            else found.warnings.append(message)
        )
    if needed.total > room:
        return found.warnings.append(
            f"{line}. It may run out: set {stage}.gradient_checkpointing, or lower "
            f"{stage}.per_device_train_batch_size or the token limits."
        )
    return found.lines.append(line)


def _room(job: Job, target: Target) -> tuple[float | None, str, bool]:
    """One rank's memory, what it is, and whether it is known."""
    if target.is_here and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, "on this machine's GPU", True
    if target.is_here:
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        for path in _CGROUP_LIMITS:
            with suppress(OSError, ValueError):
                sizes.append(int(Path(path).read_text()))
        return min(sizes) / target.per_node, "on this machine", True
    if not target.gpus:
        return target.memory, "as the pod's limit", True
    if stated := job.resources.gpu_memory_gb:
        return stated * GB, "in resources.gpu_memory_gb", True
    return _ASSUMED_GPU, "assumed for a GPU (set resources.gpu_memory_gb)", False


def _shape(spec: ModelSpec, lora: Lora | None, stage: str, found: Findings) -> Shape:
    model, config = empty_model(spec), spec.config.get_text_config()
    parameters = sum(weight.numel() for weight in model.parameters())
    if lora and lora.adapter:
        trained = _stored_adapter(Adapter.at(lora.adapter), spec, stage, found)
    else:
        trained = _adapters(model, lora, stage, found) if lora else parameters
    width, heads = config.hidden_size, config.num_attention_heads
    inner = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", 4 * width)
    cached = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    total = parameters + (0 if not lora else 2 * trained if lora.adapter else trained)
    changes = any(getattr(config, key, None) not in (None, 1) for key in _LOGIT_CHANGES)
    sizes = (config.num_hidden_layers, width, inner, cached, config.vocab_size)
    return Shape(
        total, trained, *sizes, changes, _linear(model) if lora and lora.load_in_4bit else 0
    )


def _linear(model: Any) -> int:
    """The weights that bitsandbytes takes. A mixture's fused experts are not among them."""
    layers = (x for x in model.modules() if isinstance(x, torch.nn.Linear | Conv1D))
    return sum(x.weight.numel() for x in layers if x is not model.get_output_embeddings())


def _stored_adapter(adapter: Adapter, spec: ModelSpec, stage: str, found: Findings) -> int:
    """Any model of its base's shape would take it, and a copy may have any name."""
    key, base = f"{stage}.lora.adapter", str(adapter.config.get("base_model_name_or_path"))
    with suppress(InputError):
        base = adapter.base
    if any(adapter_digest(x) == adapter_digest(adapter.name) for x in _adapters_in(spec.name)):
        raise InputError(
            f"{key} is already part of the `model`, and so would act twice. Set model to {base}."
        )
    if _place(base) == _place(spec.name):
        adapter.require_same_base()
    elif not _look_alike(base, spec.name):
        found.warnings.append(
            f"{key} was trained on {base}. Make sure that the stage starts from those weights."
        )
    if (file := adapter.folder / "chat_template.jinja").is_file() and not spec.chat_template:
        own_template = load_chat(spec).tokenizer.chat_template
        if isinstance(own_template, str) and own_template.strip() not in file.read_text("utf-8"):
            found.warnings.append(
                f"{key} has another chat template than the model, whose own is used. To keep the "
                f"adapter's, set chat_template to {file}."
            )
    with fitting(adapter, spec.name):
        shapes = shapes_in(adapter.weights)
    return sum(math.prod(shape) for name, shape in shapes.items() if ".lora_" in name)


def _adapters_in(model: str) -> list[str]:
    """Those that it consists of, or the one that its stage merged into it."""
    if own := Adapter.find(model):
        return [each.name for each in own.down_to_base(Adapter.find)]
    stage, _, last = _place(model).rpartition("/")
    if is_hub_name(model) or last != MODEL:
        return []
    store = Workspace.at(stage).store
    return [store.uri(ADAPTER)] if store.list(ORIGIN) and store.list(ADAPTER) else []


def _look_alike(first: str, second: str) -> bool:
    """A hub model's download keeps its name, but every stage's folder is called `model`."""
    is_on_hub = is_hub_name(first) or is_hub_name(second)
    return is_on_hub and Path(first).name.lower() == Path(second).name.lower() != MODEL


def _place(name: str) -> str:
    return name.rstrip("/") if is_s3(name) else str(Path(name).expanduser().resolve())


def _adapters(model: Any, lora: Lora, stage: str, found: Findings) -> int:
    """PEFT takes a name for a layer's whole name or its end, and minds only if none is found."""
    matrices = {
        name: sum(layer.weight.shape)
        for name, layer in model.named_modules()
        if getattr(getattr(layer, "weight", None), "ndim", 0) == 2
    }
    if lora.target_modules == "all-linear":
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        inner = (n for n in matrices if model.get_submodule(n) not in ends)
        return lora.r * sum(matrices[name] for name in inner)
    every = [name for name, _ in model.named_modules()]
    lacking = [x for x in lora.target_modules if not any(f".{n}".endswith(f".{x}") for n in every)]
    if lacking:
        known = dict.fromkeys(name.rpartition(".")[2] for name in matrices)
        message = f"{stage}.lora.target_modules: the model has no layer {lacking[0]!r}. "
        if lacking == lora.target_modules:
            raise InputError(message + suggest(lacking[0], known))
        found.warnings.append(message + suggest(lacking[0], known))
    ends_in = tuple(f".{wanted}" for wanted in lora.target_modules)
    return lora.r * sum(size for name, size in matrices.items() if f".{name}".endswith(ends_in))
