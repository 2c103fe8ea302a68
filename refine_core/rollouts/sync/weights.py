"""A policy's weights as its files would hold them, which is how vLLM loads them.

Shapes: O = outputs, I = inputs, R = an adapter's rank, E = experts.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from refine_core.distributed import RankGroup
from refine_core.generation.chat import Chat
from refine_core.generation.decoding import Autocast, Decoding, Sampler
from refine_core.generation.vllm import RequestGenerator
from refine_core.models.loading import ModelSpec, device
from refine_core.models.quantization import dequantized
from refine_core.models.value_head import VALUE_HEAD
from refine_core.storage.journal import UNKEPT

Block = dict[str, Tensor]
"""The weights of sibling layers, such as one attention's four. A file may fuse or split them."""


class PolicyWeights(Protocol):
    """The trained weights, as a training backend offers them."""

    model: Any
    spec: ModelSpec
    rank_group: RankGroup

    def full_weights(self) -> AbstractContextManager[None]: ...

    def gather(self, weight: Tensor) -> Tensor: ...


class PolicyGenerator(RequestGenerator):
    """vLLM, with its own copy of a policy that is being trained."""

    def __init__(self, policy: PolicyWeights, chat: Chat) -> None:
        super().__init__(chat, policy.model.config, policy.model.generation_config, UNKEPT)
        self._policy = policy

    @abstractmethod
    def synced(self, version: int) -> AbstractContextManager[None]:
        """Send the policy's weights, unless vLLM still has those of this version."""

    @abstractmethod
    def sampler(self, how: Decoding, autocast: Autocast) -> Sampler: ...

    @property
    def model(self) -> Any:
        return self._policy.model

    def _batch_size(self, rows: int) -> int:
        return rows or 1


def stream_weights(policy: PolicyWeights, dtype: torch.dtype) -> Iterator[Block]:
    """Gather one weight at a time, with its adapter merged into a copy. All ranks read to the end.

    Only matrices are cast to `dtype`: vLLM keeps some vectors in fp32, such as a router's bias.
    """
    is_adapted = isinstance(policy.model, PeftModel)
    model: Any = policy.model.get_base_model() if is_adapted else policy.model
    adapters = {
        f"{_plain(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }

    def gather(weight: Tensor) -> Tensor:
        weight = dequantized(weight)
        is_buffer = not isinstance(weight, torch.nn.Parameter)
        return (weight if is_buffer else policy.gather(weight)).to(device())

    def merged(name: str, weight: Tensor) -> Tensor:
        whole = gather(weight)
        if name in adapters:
            whole = whole + _update(adapters[name], gather).reshape(whole.shape)
        return whole.to(dtype) if whole.ndim > 1 and whole.is_floating_point() else whole

    for block in _blocks(model):
        yield revert_weight_conversion(model, {n: merged(n, w) for n, w in block.items()})


def named_weights(blocks: Iterator[Block]) -> Iterator[tuple[str, Tensor]]:
    return (pair for block in blocks for pair in block.items())


def _plain(name: str) -> str:
    return name.replace(".base_layer", "")


def _blocks(model: Any) -> list[Block]:
    """What the model would save, less adapters and the value head, and tied weights only once."""
    saved = model.state_dict().keys()
    blocks: dict[str, Block] = defaultdict(dict)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name in saved and ".lora_" not in name and not name.startswith(f"{VALUE_HEAD}."):
            blocks[_plain(name).rsplit(".", 2)[0]][_plain(name)] = weight
    return list(blocks.values())


def _update(layer: Any, gather: Callable[[Tensor], Tensor]) -> Tensor:
    """What an adapter adds to its weight. PEFT's `get_delta_weight` would read only our shards."""
    [name] = layer.active_adapters
    if is_embedding := name in layer.lora_embedding_A:
        factors = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
    else:
        factors = layer.lora_A[name].weight, layer.lora_B[name].weight
    a, b = (gather(factor).float().flatten(1) for factor in factors)
    experts, rank = getattr(layer, "num_experts", 1), layer.r[name]
    a_ERI, b_ORE = a.view(experts, rank, -1), b.view(-1, rank, experts)
    update_EOI: Tensor = b_ORE.permute(2, 0, 1) @ a_ERI * layer.scaling[name]
    is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    return update_EOI.mT if is_embedding or is_transposed or layer.fan_in_fan_out else update_EOI
