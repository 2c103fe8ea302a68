"""FSDP2: each rank holds a slice of every weight, of its gradient and of its optimiser state.

Weights are gathered in their own dtype, a block at a time, so the result is that of one device.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from refine_core.distributed import start_process_group
from refine_core.errors import InputError
from refine_core.models.loading import device
from refine_core.training.backends.base import Loader, T
from refine_core.training.backends.native import Native


class Fsdp(Native):
    is_sharded = True
    _is_whole = False

    def wrap(self, load: Loader) -> None:
        self.wrapped = self.model = self._sharded(load(False))
        # Else ranks whose rows reach different weights would exchange different gradients.
        self.model.set_reduce_scatter_unused_params(True)
        self._reached: set[str] = set()
        names = {weight: name for name, weight in self.model.named_parameters()}
        for unit in _units(self.model):
            unit.unshard()
            # A gathered weight stays one object, and keeps the `requires_grad` that it is made
            # with. So it must not first be made while adapters are disabled.
            for name, weight in self.model.named_parameters():
                if weight.requires_grad and weight not in names:
                    weight.register_post_accumulate_grad_hook(
                        lambda _, name=name: self._reached.add(name)
                    )
            unit.reshard()

    def frozen(self, load: Loader) -> Any:
        return self._sharded(load(False).requires_grad_(False))

    def accumulate(self, micro_batches: Sequence[T]) -> Iterator[T]:
        """Every pass exchanges its gradients: to wait for the last, a rank would keep them all."""
        return iter(micro_batches)

    def step(self) -> tuple[float, float]:
        """A weight that no rank has reached has zeros for a gradient, on which Adam would move."""
        for name in set(self.trained).difference(*self.rank_group.gather(self._reached)):
            self.trained[name].grad = None
        self._reached.clear()
        return super().step()

    @contextmanager
    def full_weights(self) -> Iterator[None]:
        if self._is_whole:
            yield
            return
        self._is_whole = True
        self.model.set_reshard_after_forward(False)
        try:
            for unit in _units(self.model):
                unit.unshard()
            yield
        finally:
            self._is_whole = False
            self.model.set_reshard_after_forward(True)
            for unit in _units(self.model):
                unit.reshard()
            torch.clear_autocast_cache()

    def gather(self, weight: Tensor) -> Tensor:
        """Within `full_weights` it is a copy, since a gathered weight's memory is freed after."""
        weight = weight.detach()
        return weight.full_tensor() if isinstance(weight, DTensor) else weight.clone()

    def _sharded(self, model: Any) -> Any:
        """Take a model on the CPU. Only one of its blocks at a time is whole on the device."""
        if scalars := [name for name, weight in model.named_parameters() if not weight.ndim]:
            raise InputError(
                f"FSDP2 cannot split {scalars[0]} of {self.spec.name}, which is a single number. "
                "Set fsdp to false."
            )
        ranks = self.rank_group.ranks
        if not dist.is_initialized():  # Even one rank needs a process group.
            start_process_group(dist.HashStore(), ranks)
        mesh = init_device_mesh(device().type, (ranks.count,))
        # It warns of changing a pass's outputs in place, which no loss does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        for unit in (*_blocks(model), model):
            # The root is resharded too, so that between passes all parameters are the sharded ones.
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            unit.register_forward_hook(self._drop_casts)
        # FSDP2 takes what runs first for the root. Sampling would begin with an encoder's block.
        model.start_fsdp = lambda _: None
        register_fsdp_forward_method(model, "start_fsdp")
        model.start_fsdp(0)  # On CUDA, torch 2.11 needs an argument to move to the device.
        return model

    def _drop_casts(self, *_: Any) -> None:
        """Autocast's cache would collect a bf16 copy of the whole model on each rank."""
        if not self._is_whole:
            torch.clear_autocast_cache()


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists of layers. One that shares a weight stays with the root.

    A list within a block, such as of experts, has items that a pass may skip on one rank.
    """
    lists = (x for x in model.modules() if isinstance(x, nn.ModuleList))
    items = [x for own in lists for x in own if not isinstance(x, nn.ModuleList | nn.ModuleDict)]
    inner = {part for item in items for part in item.modules() if part is not item}

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [x for x in items if x not in inner and uses(x).items() <= everywhere.items()]


def _units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
