"""What differs when DeepSpeed holds the weights and the optimiser."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl.models import unwrap_model_for_generation

from refine_core.config.ranks import Ranks
from refine_core.distributed import start_process_group
from refine_core.errors import InputError
from refine_core.models.loading import device
from refine_core.models.value_head import VALUE_HEAD
from refine_core.training.overrides import without_step_hook
from refine_core.training.zero_config import Zero

_gathered: set[Any] = set()


def prepare(ranks: Ranks, zero: Zero | None) -> None:
    """Call this before the trainer's arguments are made. Even one rank needs a process group."""
    # accelerate imports DeepSpeed wherever it is installed, which warns unless it is told this.
    if device().type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if zero is None:
        return
    import deepspeed
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    for name in ("DeepSpeed", "accelerate.accelerator"):  # Their notes are on settings we derive.
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # This CPU extension is compiled at first use, under a lock that a killed run leaves behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # An optimizer that the user's file names is compiled with the ninja beside this Python.
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
    DeepSpeedZeroConfig(
        **{k: v for k, v in zero.config["zero_optimization"].items() if v != "auto"}
    )
    if ranks.count == 1 and not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        start_process_group(dist.HashStore(), ranks)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


@contextmanager
def settings_of(choice: str | None) -> Iterator[None]:
    """Blame the user's file for what transformers or DeepSpeed refuse in it."""
    try:
        yield
    except ValueError as error:
        about = f"{getattr(error, 'title', '')} {error}"
        if choice is None or isinstance(error, InputError) or "deepspeed" not in about.lower():
            raise
        if isinstance(error, ValidationError):
            faults = (f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in error.errors())
            raise InputError(f"{choice}: {'; '.join(faults)}. Correct or remove it.") from None
        raise InputError(f"{choice}: {error}") from None


@contextmanager
def whole_weights(trainer: Any) -> Iterator[None]:
    """Under ZeRO-3 each forward pass is a collective, but ranks sample for different lengths."""
    if not is_deepspeed_zero3_enabled() or trainer in _gathered:
        yield
        return
    engine = trainer.model_wrapped
    with unwrap_model_for_generation(engine, trainer.accelerator), without_step_hook(engine):
        _gathered.add(trainer)
        try:
            yield
        finally:
            _gathered.remove(trainer)


def skipped_step(trainer: Any) -> bool:
    """DeepSpeed passes over a step whose gradient is not finite, and says nothing."""
    return bool(trainer.is_deepspeed_enabled and trainer.deepspeed.optimizer.overflow)


def trained_weights(model: Any, is_sharded: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Collect the fp32 masters of the trained weights, one at a time. All ranks take part."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad or name.startswith(f"{VALUE_HEAD}."):
            continue
        if is_sharded:
            from deepspeed.utils import safe_get_full_fp32_param

            weight = safe_get_full_fp32_param(weight)
        yield name, weight.detach()
