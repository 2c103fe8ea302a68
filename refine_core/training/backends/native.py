"""What one device, DDP and FSDP2 share: torch's own optimiser, and one stored state."""

import math
from abc import abstractmethod
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from refine_core.errors import InputError
from refine_core.training.backends.base import Backend, Loader, Schedule
from refine_core.training.backends.migration import TrainerCheckpoint
from refine_core.training.backends.optimizer import adamw, scheduler_for
from refine_core.training.backends.state import (
    FOLDER,
    UPDATES,
    WEIGHT,
    State,
    Stored,
    StoredState,
    write_state,
)


class Native(Backend):
    """Each of these backends resumes the others' checkpoints."""

    @abstractmethod
    def wrap(self, load: Loader) -> None:
        """Set `model` and `wrapped`, so that a backward pass averages the ranks' gradients."""

    def prepare(self, load: Loader, schedule: Schedule) -> None:
        self.wrap(load)
        self.trained = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
        self.optimizer = adamw(self.model, self.settings)
        self.scheduler: Any = scheduler_for(self.optimizer, self.settings, schedule)

    def backward(self, loss: Tensor) -> None:
        (loss * self.rank_group.ranks.count).backward()

    def step(self) -> tuple[float, float]:
        limit, rate = self.settings.max_grad_norm or math.inf, self.optimizer.param_groups[0]["lr"]
        norm = self.gather(torch.nn.utils.clip_grad_norm_(self.trained.values(), limit))
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return float(norm), float(rate)

    def save(self, folder: Path) -> None:
        write_state(folder, self._state(), self.rank_group.ranks)

    def load(self, folder: Path) -> None:
        try:
            is_current = (folder / FOLDER).is_dir()
            self._read(StoredState(folder) if is_current else TrainerCheckpoint(folder, self.model))
        except (ValueError, OSError, SafetensorError, UnpicklingError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"Cannot resume from the checkpoint {folder}: {cause}. Use the model and the "
                "versions of transformers and peft that wrote it, or start its stage again with "
                "--redo STAGE:LABEL."
            ) from None

    def _state(self) -> State:
        """All but the count are the live tensors."""
        state = {UPDATES: torch.tensor(self.scheduler.last_epoch)}
        for name, weight in self.trained.items():
            own = {WEIGHT: weight, **self.optimizer.state.get(weight, {})}
            state |= {f"{kind}/{name}": tensor.detach() for kind, tensor in own.items()}
        return state

    def _read(self, stored: Stored) -> None:
        self.optimizer.state.clear()
        for name, weight in self.trained.items():
            if f"step/{name}" in stored.shapes:  # Adam has no state before a first gradient.
                self.optimizer.state[weight] = {
                    "step": torch.zeros((), device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        state = self._state()
        for key in sorted(state.keys() | stored.shapes.keys()):
            if key not in state:
                raise ValueError(f"it has {key}, which the model lacks")
            if stored.shapes.get(key) != state[key].shape:
                raise ValueError(f"it has no {key} of the shape {[*state[key].shape]}")
        stored.read_into(state)
        self.scheduler.last_epoch = updates = int(state[UPDATES])
        for group in self.optimizer.param_groups:  # They have one schedule.
            group["lr"] = group["initial_lr"] * self.scheduler.lr_lambdas[0](updates)
