"""AdamW and its learning-rate schedule."""

import re
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from refine_core.config.training import Training
from refine_core.training.backends.base import Schedule

_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.|_)norm(?:$|\.)")


def parameter_groups(model: Any) -> tuple[list[str], list[str]]:
    """The names of the trained weights that decay, and of the others: biases and norms."""
    groups: tuple[list[str], list[str]] = [], []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.LayerNorm)
            groups[is_norm or bool(_NOT_DECAYED.search(name.lower()))].append(name)
    return groups


def adamw(model: Any, settings: Training) -> torch.optim.AdamW:
    groups = [
        {"params": [*map(model.get_parameter, names)], "weight_decay": decay}
        for names, decay in zip(parameter_groups(model), (settings.weight_decay, 0.0), strict=True)
    ]
    return torch.optim.AdamW(groups, settings.learning_rate, fused=True)


def scheduler_for(optimizer: Any, settings: Training, schedule: Schedule) -> LRScheduler:
    found: LRScheduler = get_scheduler(
        settings.lr_scheduler_type, optimizer, schedule.warmup, schedule.updates
    )
    return found
