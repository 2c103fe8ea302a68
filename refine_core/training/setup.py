"""What all trainers do alike before their loop."""

import math
import random
from copy import deepcopy
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments, set_seed

from refine_core.config.training import Training
from refine_core.context import Context
from refine_core.distributed import RankGroup
from refine_core.errors import TransientError
from refine_core.generation.loading import load_chat
from refine_core.models.loading import ModelSpec, device, load_model
from refine_core.training import zero
from refine_core.training.checkpoints.store import DRAFTS
from refine_core.training.lora import with_adapters
from refine_core.training.overrides import use_one_gpu
from refine_core.training.zero_config import Zero

A = TypeVar("A", bound=TrainingArguments)

_PASSED_ON = {"learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"}


class Setup:
    """Joins the other ranks. Make `arguments` before `load_trainable`: ZeRO-3 then shards the
    weights as it loads them."""

    def __init__(self, context: Context[Any], spec: ModelSpec, settings: Training) -> None:
        self.context, self.spec, self.settings = context, spec, settings
        self.chat, self.rank_group = load_chat(spec), RankGroup(context.ranks)
        self.chat.require_trainable()
        self.chat.add_end_token()
        self.drafts = context.folder / DRAFTS
        self.micro_batch = settings.micro_batch(context.ranks.count, context.stage)
        self.zero = Zero.load(context.job.deepspeed) if context.job.deepspeed else None
        with zero.settings_of(context.job.deepspeed):
            zero.prepare(context.ranks, self.zero)

    def require_same(self, rows: int) -> None:
        """Each rank selects the rows itself, and a grader's time-out on one could drop a row."""
        if len(set(counts := self.rank_group.gather(rows))) > 1:
            raise TransientError(f"The ranks found different numbers of rows: {counts}. Run again.")

    def arguments(self, kind: type[A], steps: int, **more: Any) -> A:
        settings, on_cpu = self.settings, device().type == "cpu"
        at_once = self.micro_batch * self.context.ranks.count
        values: dict[str, Any] = settings.model_dump(include=_PASSED_ON) | {
            "output_dir": str(self.drafts),
            "max_steps": steps,
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": settings.update_size // at_once,
            "activation_checkpointing": settings.gradient_checkpointing,
            "seed": self.context.job.seed,
            "bf16": self.spec.bf16,
            "use_cpu": on_cpu,
            "deepspeed": deepcopy(self.zero.config) if self.zero else None,
            # Else DDP regroups the gradients after its first step, and a resumed run rounds them
            # differently.
            "ddp_find_unused_parameters": True,
            "dataloader_pin_memory": not on_cpu,
            # `Monitor` sees every step, and does the logging and saving.
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if kind is not TrainingArguments:  # TRL's own.
            values["pad_to_multiple_of"] = None if on_cpu else "auto"
            values["trust_remote_code"] = self.spec.trust_remote_code
        arguments = use_one_gpu(kind(**values | more))
        assert arguments.world_size == self.context.ranks.count
        return arguments

    def load_trainable(self) -> Any:
        """Trained weights are fp32, since bf16 would round a small update to nothing."""
        lora = self.settings.lora
        dtype = "auto" if lora and self.spec.bf16 else torch.float32
        # DeepSpeed moves the weights itself, once it has made them smaller.
        model = load_model(self.spec, self.chat, dtype, to_device=not self.zero)
        set_seed(self.context.job.seed)
        if lora is None:
            return model
        return with_adapters(model, self.settings, self.context.stage, self.spec.on_vllm)


def data_order(rows: int, count: int, seed: int) -> list[int]:
    """Return `count` row numbers: one fresh shuffle after another.

    The trainer reads them in sequence, so a resume finds its place from the step alone, on any
    number of ranks, and every batch is full.
    """
    rng = random.Random(seed)
    epochs = (rng.sample(range(rows), rows) for _ in range(math.ceil(count / rows)))
    return [row for epoch in epochs for row in epoch][:count]
