"""The set-up of each side's trainer that all cases share. An order's `settings` come last."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def our_stage(method: str, order: Any, folder: str, how: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The context, the model's spec and the settings of a stage that saves no checkpoint."""
    from refine_core.context import Context
    from refine_core.models.loading import ModelSpec
    from refine_core.runs.jobs.loading import parse_job
    from refine_core.storage.workspace import Workspace

    values = {"name": "benchmark", "method": method, method: how | order["settings"]}
    values |= {"model": order["model"], "precision": order["precision"], "engine": "transformers"}
    values |= {"seed": order.get("seed", 0), "checkpoint": {"every_steps": 10**6}}
    job: Any = parse_job(values | {"data": {"train": "builtin:arithmetic"}}, "the benchmark")
    Path(folder, method).mkdir()
    context = Context(job, Workspace.at(folder), method)
    return context, ModelSpec.of(job, job.model), getattr(job, method)


def trl_settings(order: Any, folder: str, how: dict[str, Any], rows: int) -> dict[str, Any]:
    """The arguments of a config of TRL's, for `rows` in a step."""
    on_cpu = not torch.cuda.is_available()
    shared: dict[str, Any] = {
        "output_dir": folder,
        "bf16": order["precision"] == "bf16",
        "use_cpu": on_cpu,
        "dataloader_pin_memory": not on_cpu,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        # TRL's default is on, which costs it a third more time.
        "activation_checkpointing": False,
    }
    shared |= {"pad_to_multiple_of": None} if on_cpu else {}
    shared |= how | order["settings"]
    return shared | {"gradient_accumulation_steps": rows // shared["per_device_train_batch_size"]}


def trl_parts(model: str) -> dict[str, Any]:
    """The model, with fp32 weights as ours has, and its tokenizer."""
    return {
        "model": AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        "processing_class": AutoTokenizer.from_pretrained(model),
    }
