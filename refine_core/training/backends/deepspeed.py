"""DeepSpeed's ZeRO. Stage 1 shards the optimiser, 2 also the gradients, and 3 also the weights.

DeepSpeed is an extra, and is imported only once a job asks for it.
"""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor

from refine_core.config.ranks import Ranks
from refine_core.config.training import Training
from refine_core.distributed import RankGroup, start_process_group
from refine_core.errors import InputError
from refine_core.models.loading import ModelSpec, device
from refine_core.training.backends.base import Backend, Loader, Schedule, T
from refine_core.training.backends.optimizer import adamw, scheduler_for
from refine_core.training.backends.zero_config import PRESETS, Zero
from refine_core.training.backends.zero_resharding import is_laid_out_for, load_resharded


class DeepSpeed(Backend):
    """`choice` is the job's `deepspeed`: a preset or a JSON file."""

    is_sharded = True

    def __init__(
        self, spec: ModelSpec, settings: Training, rank_group: RankGroup, choice: str
    ) -> None:
        super().__init__(spec, settings, rank_group)
        self._choice, self._zero = choice, Zero.load(choice)
        self.layout = self._zero.layout
        self._is_gathered = False
        self._deepspeed = _start(rank_group.ranks)

    def prepare(self, load: Loader, schedule: Schedule) -> None:
        config = self._config(self._zero, schedule)
        self.model = self._load(load, config)
        if config["zero_optimization"].get("offload_param") and not self.settings.lora:
            # A value head is added in fp32, and offloaded weights must all have one dtype.
            for weight in self.model.parameters():
                weight.data = weight.data.to(self.model.dtype)
        optimizer = None if "optimizer" in config else adamw(self.model, self.settings)
        is_offloaded = config["zero_optimization"].get("offload_optimizer", {}).get("device")
        if optimizer and is_offloaded in ("cpu", "nvme") and config["zero_force_ds_cpu_optimizer"]:
            optimizer = self._deepspeed.ops.adam.DeepSpeedCPUAdam(optimizer.param_groups)
        scheduler = partial(scheduler_for, settings=self.settings, schedule=schedule)
        with self._blaming_the_file():
            self.wrapped, *_ = self._deepspeed.initialize(
                model=self.model,
                config=config | {"zero_allow_untested_optimizer": True},
                optimizer=optimizer,
                model_parameters=[w for w in self.model.parameters() if w.requires_grad],
                lr_scheduler=None if "scheduler" in config else scheduler,
            )

    def frozen(self, load: Loader) -> Any:
        if self._zero.stage < 3:
            return super().frozen(load)
        config = self._config(self._zero.for_inference(), Schedule(0, 0))
        model = self._load(load, config).requires_grad_(False)
        self._deepspeed.initialize(model=model, config=config)  # The model's hooks keep the engine.
        return model.eval()

    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        for number, micro_batch in enumerate(micro_batches, 1):
            self.wrapped.set_gradient_accumulation_boundary(number == len(micro_batches))
            yield micro_batch

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages the ranks' gradients, and would average the passes' too.
        self.wrapped.backward(loss * self.rank_group.ranks.count, scale_wrt_gas=False)

    def step(self) -> tuple[float, float]:
        rate = self.wrapped.get_lr()[0]
        self.wrapped.step()
        # For a gradient that is not finite, DeepSpeed either skips the step or gives a norm of -1.
        norm = float(self.wrapped.get_global_grad_norm() or 0)
        return norm if norm >= 0 and self.wrapped.was_step_applied() else math.nan, float(rate)

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        """ZeRO-3's hooks make each layer's pass a collective, so they come off meanwhile."""
        if self._zero.stage < 3 or self._is_gathered:
            yield
            return
        hooks = self.wrapped.optimizer.parameter_offload
        hooks.partition_all_parameters()
        hooks.destroy()
        hooks.forward_hooks, hooks.backward_hooks = [], []
        self._is_gathered = True
        try:
            with self._deepspeed.zero.GatheredParameters(self.model.parameters()):
                yield
        finally:
            self._is_gathered = False
            hooks.setup_zero_stage3_hooks()

    def gather(self, weight: Any) -> Tensor:
        if weight.requires_grad:
            master: Tensor = self._deepspeed.utils.safe_get_full_fp32_param(weight).detach()
            return master
        is_partitioned = self._zero.stage == 3 and not self._is_gathered
        if is_partitioned and weight.ds_status.name != "NOT_AVAILABLE":
            # It was prefetched for a pass that never came, or is kept for the next one.
            self.wrapped.optimizer.parameter_offload.partition_all_parameters()
        with self._deepspeed.zero.GatheredParameters(weight, enabled=is_partitioned):
            return super().gather(weight)

    def save(self, folder: Path) -> None:
        self.wrapped.save_checkpoint(str(folder), exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        engine = self.wrapped
        if is_laid_out_for(folder, self.rank_group.ranks.count):
            _, saved = engine.load_checkpoint(
                str(folder), load_module_strict=False, load_lr_scheduler_states=False
            )
        else:
            saved = load_resharded(engine, folder, self.rank_group)
        # In format 1, DeepSpeed has the schedule only if the user's file named a scheduler.
        position = saved["lr_scheduler"] or torch.load(folder / "scheduler.pt")
        engine.lr_scheduler.load_state_dict(position)

    def _config(self, zero: Zero, schedule: Schedule) -> dict[str, Any]:
        ranks = self.rank_group.ranks.count
        width = getattr(self.spec.config.get_text_config(), "hidden_size", None)
        with self._blaming_the_file():
            config = zero.resolved(self.settings, schedule, ranks, self.spec.bf16, width)
            self._deepspeed.DeepSpeedConfig(config)  # Else loading would blame the model.
        return config

    def _load(self, load: Loader, config: dict[str, Any]) -> Any:
        """On the CPU, or sharded as it loads. DeepSpeed moves weights once they are smaller."""
        from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

        # Sharded as it loads, T5's output layer would be taken for a copy of its embeddings.
        if self.spec.is_seq2seq:
            return load(False)
        # While this is set, ZeRO-3 shards every model that transformers loads.
        _held_weakly = HfDeepSpeedConfig(config)
        try:
            return load(False)
        finally:
            unset_hf_deepspeed_config()

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """DeepSpeed refuses a setting with any of these errors."""
        try:
            yield
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in error.errors())
            raise InputError(
                f"{self._choice}: {'; '.join(faults)}. Correct or remove it."
            ) from None
        except (ValueError, AssertionError, TypeError, AttributeError) as error:
            if self._choice in PRESETS and not isinstance(error, ValueError):
                raise
            raise InputError(f"{self._choice}: {error}") from None


def _start(ranks: Ranks) -> Any:
    """Import DeepSpeed and give it the process group, which even one rank needs."""
    if device().type == "cpu":  # It warns unless it is told.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # Its notes are on settings we derive.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # This CPU extension is compiled at first use, under a lock that a killed run leaves behind.
    # DeepSpeed has no public switch for it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # An optimizer that the user's file names is compiled with the ninja beside this Python.
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}"
    if ranks.count == 1 and not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        start_process_group(dist.HashStore(), ranks)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    return deepspeed
