"""What SFT and GRPO do alike before and after TRL's loop."""

import math
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PrinterCallback, set_seed

from refine_core.errors import InputError
from refine_core.inference.chat import Chat
from refine_core.inference.models import ModelSpec, device, load_model
from refine_core.stages import Context, Summary
from refine_core.storage.files import new_folder, remove
from refine_core.training.monitor import Monitor
from refine_core.training.settings import Training


def load_trainable(context: Context[Any], spec: ModelSpec, chat: Chat, settings: Training) -> Any:
    """Trained weights are fp32, since bf16 would round a small update to nothing."""
    lora = settings.lora
    model = load_model(spec, chat, "auto" if lora and spec.bf16 else torch.float32)
    if lora is None:
        return model
    set_seed(context.job.seed)
    try:
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora.model_dump()))
    except ValueError as error:
        raise InputError(f"{context.stage}.lora.target_modules: {error}") from None


def data_order(rows: int, count: int, seed: int) -> list[int]:
    """Return `count` row numbers: one fresh shuffle after another.

    The trainer reads them in sequence, so a resume finds its place from the step alone, and every
    batch is full.
    """
    rng = random.Random(seed)
    epochs = (rng.sample(range(rows), rows) for _ in range(math.ceil(count / rows)))
    return [row for epoch in epochs for row in epoch][:count]


def trainer_arguments(
    context: Context[Any], spec: ModelSpec, settings: Training, steps: int
) -> dict[str, Any]:
    passed_on = {
        "learning_rate",
        "lr_scheduler_type",
        "warmup_steps",
        "weight_decay",
        "max_grad_norm",
        "logging_steps",
    }
    return settings.model_dump(include=passed_on) | {
        "output_dir": str(context.folder / ".trainer"),
        "max_steps": steps,
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": settings.batch_size // settings.micro_batch,
        "activation_checkpointing": settings.gradient_checkpointing,
        "seed": context.job.seed,
        "bf16": spec.bf16,
        "use_cpu": device().type == "cpu",
        "dataloader_pin_memory": device().type == "cuda",
        "pad_to_multiple_of": None if device().type == "cpu" else "auto",
        "trust_remote_code": spec.trust_remote_code,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train_and_export(context: Context[Any], trainer: Any, monitor: Monitor, chat: Chat) -> Summary:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(monitor)
    resumed = str(monitor.checkpoints.path(monitor.resume_step)) if monitor.resume_step else None
    with monitor.progress:
        trainer.train(resume_from_checkpoint=resumed)
    model = trainer.model
    if isinstance(model, PeftModel):
        model = model.float().merge_and_unload()
    model.config.use_cache = True
    with new_folder(context.folder / "model") as draft:
        model.save_pretrained(draft)
        chat.tokenizer.save_pretrained(draft)
    remove(Path(trainer.args.output_dir))
    final = {name: value for name, value in monitor.last.items() if name.startswith("eval_")}
    return {"steps": trainer.state.global_step, **final}
