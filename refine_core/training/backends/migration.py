"""Checkpoints of format 1, which transformers' Trainer wrote, read as today's state."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from refine_core.models.value_head import VALUE_HEAD
from refine_core.training.backends.optimizer import parameter_groups
from refine_core.training.backends.state import UPDATES, WEIGHT, State


class TrainerCheckpoint:
    """Raises `ValueError` where the files cannot be matched with the model's parameters."""

    def __init__(self, folder: Path, model: Any) -> None:
        weights = _adapters(folder) if isinstance(model, PeftModel) else _weights(folder, model)
        self._state = {f"{WEIGHT}/{name}": weight for name, weight in weights.items()}
        self._state |= _adam(folder, model)
        self._state[UPDATES] = torch.tensor(_unpickled(folder / "scheduler.pt")["last_epoch"])
        self.shapes: Mapping[str, tuple[int, ...]] = {k: x.shape for k, x in self._state.items()}

    def read_into(self, state: State) -> None:
        for key, target in state.items():
            stored = self._state[key].detach()
            if isinstance(target, DTensor):
                stored = distribute_tensor(
                    stored, target.device_mesh, target.placements, src_data_rank=None
                )
            target.detach().copy_(stored)


def _unpickled(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _adam(folder: Path, model: Any) -> State:
    """The file knows a parameter only by its position in `parameter_groups`."""
    stored, groups = _unpickled(folder / "optimizer.pt"), parameter_groups(model)
    positions = [group["params"] for group in stored["param_groups"]]
    if (then := [*map(len, positions)]) != (now := [*map(len, groups)]):
        raise ValueError(f"its optimiser has groups of {then} weights, and the model's of {now}")
    return {
        f"{kind}/{name}": value
        for own, names in zip(positions, groups, strict=True)
        for position, name in zip(own, names, strict=True)
        for kind, value in stored["state"].get(position, {}).items()
    }


def _adapters(folder: Path) -> dict[str, Tensor]:
    """PEFT stores them without the adapter's name, and beside frozen embeddings that have one."""
    weights = {}
    for key, weight in load_file(folder / "adapter_model.safetensors").items():
        if ".lora_" in key:
            layer = key.removesuffix(".weight")
            weights[f"{layer}.default{key.removeprefix(layer)}"] = weight
    if (head := folder / f"{VALUE_HEAD}.safetensors").exists():
        weights |= {f"{VALUE_HEAD}.{key}": weight for key, weight in load_file(head).items()}
    return weights


def _weights(folder: Path, model: Any) -> dict[str, Tensor]:
    """Only transformers can undo how it renames, splits and unties weights as it saves them.

    The class and its config are the model's own, so the folder cannot name code to run.
    """
    kind: Any = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    stored, found = kind.from_pretrained(
        folder,
        config=deepcopy(model.config),
        dtype=torch.float32,
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    head = {key for key in found["unexpected_keys"] if key.startswith(f"{VALUE_HEAD}.")}
    misfits = {*found["missing_keys"], *found["unexpected_keys"]} - head
    if misfits := misfits | {name for name, *_ in found["mismatched_keys"]}:
        raise ValueError(f"its weights and the model's differ in {min(misfits)}")
    trained = {name for names in parameter_groups(model) for name in names}
    weights = {k: x for k, x in stored.named_parameters(remove_duplicate=False) if k in trained}
    for path in folder.glob("model*.safetensors") if head else ():
        weights |= {key: weight for key, weight in load_file(path).items() if key in head}
    return weights
