"""Copies between the host and a device that keep a GPU's queue of work full.

`torch.tensor(..., device=...)`, `new_tensor`, a plain `to` and an index that is a list all make the
host wait until a GPU has done all that it was given. So does each read of a result.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue the copy, and do not wait for it. A GPU allows that only from pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def indices_on(values: Sequence[Any], device: torch.device) -> Tensor:
    """Whole numbers, which may be none, as a tensor on the device."""
    return to_device(torch.tensor(values, dtype=torch.long), device)


def tensor_like(values: Sequence[Any], like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without the wait."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


def to_lists(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Each tensor's numbers, exactly, with one wait for all. They are on one device."""
    if not tensors:
        return []
    numbers = iter(torch.cat([each.detach().flatten().double() for each in tensors]).tolist())
    return [[*islice(numbers, each.numel())] for each in tensors]
