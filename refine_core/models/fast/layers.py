"""Cheaper ways to compute a linear layer, which stand in for its own for a while."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_CPU = torch.cpu.get_capabilities()
_IS_AMD = _CPU.get("sse4a", False)
_BLOCKED_TYPES = [
    dtype
    for dtype, needs in ((torch.float32, "avx2"), (torch.bfloat16, "avx512_bf16"))
    if _CPU.get(needs) and torch.backends.mkldnn.is_available()
]
_MOST_COPIED_BYTES = 2**31
_WORTH_BLOCKING, _USUAL_ROWS = 16, 32
_FEW_ROWS = range(2, 129) if _IS_AMD else range(4, 57)
"""Where the weight on the left is faster, as timed on an EPYC and a Xeon. Timing it in each run
would let the rounding differ after a resume."""
_LARGE_LAYER = 2**16


def is_plain(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear and "forward" not in vars(layer)


@contextmanager
def computed_by(forward: Callable[[Any, Tensor], Tensor], layers: Iterable[Any]) -> Iterator[None]:
    """The layers' hooks still run, so ZeRO-3 gathers their weights as ever."""
    layers = list(layers)
    for layer in layers:
        layer.forward = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def computing_type(layer: Any) -> torch.dtype:
    device, own = layer.weight.device.type, layer.weight.dtype
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else own


def _cast_layers(model: Any) -> list[Any]:
    return [x for x in filter(is_plain, model.modules()) if computing_type(x) != x.weight.dtype]


def for_sampling(
    model: Any, max_tokens: int, invariant: bool = False
) -> AbstractContextManager[None]:
    """On a CPU, much of a token's time goes into rearranging weights for their products, and
    autocast would cast a frozen one anew each time. So the layers get copies that are ready.

    A short reply would not pay for a copy that no cast needs, so that waits for some passes,
    unless all must round alike, as with `invariant`.
    """
    if model.device.type != "cpu":  # A GPU may have no room for a second copy of the weights.
        return nullcontext()
    plain, cast = [*filter(is_plain, model.modules())], {*_cast_layers(model)}
    is_long = max_tokens >= _WORTH_BLOCKING
    ready, uses = cache(_blocked if is_long else _cast), Counter[Any]()
    copies = is_long and sum(x.weight.nbytes for x in plain) <= _MOST_COPIED_BYTES

    def forward(layer: Any, states: Tensor) -> Tensor:
        uses[layer] += 1
        is_due = layer in cast or (copies and (invariant or uses[layer] > _WORTH_BLOCKING))
        return ready(layer)(states) if is_due else _weight_first(layer, states)

    return computed_by(forward, plain)


def _cast(layer: Any) -> Callable[[Tensor], Tensor]:
    return partial(linear, weight=layer.weight.to(computing_type(layer)), bias=layer.bias)


def _blocked(layer: Any) -> Callable[[Tensor], Tensor]:
    """In oneDNN's own layout, as torch's compiler and vLLM keep weights."""
    dtype, operators = computing_type(layer), torch.ops.mkldnn
    if dtype not in _BLOCKED_TYPES or layer.weight.numel() < _LARGE_LAYER:
        return _cast(layer)
    weight = operators._reorder_linear_weight(layer.weight.detach().to(dtype), _USUAL_ROWS)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    product = operators._linear_pointwise.default
    return lambda states: product(states.to(dtype), weight, bias, "none", [], "")


def _weight_first(layer: Any, states: Tensor) -> Tensor:
    """In fp32, a CPU multiplies a few rows by a weight far faster with the weight on the left."""
    if layer.weight.dtype != torch.float32 or states.numel() // layer.in_features not in _FEW_ROWS:
        return linear(states, layer.weight, layer.bias)
    output = torch.mm(layer.weight, states.reshape(-1, layer.in_features).T).T.contiguous()
    output = output if layer.bias is None else output.add_(layer.bias)
    return output.view(*states.shape[:-1], -1)


def for_training(model: Any) -> AbstractContextManager[None]:
    """Autocast would keep a copy of every weight for the backward pass. Casting it again is cheap.

    Checkpointing keeps none, and repeats the pass later, when it has to find the same layers.
    """
    applies = torch.is_grad_enabled() and not model.is_activation_checkpointing
    large = (x for x in _cast_layers(model) if x.weight.numel() >= _LARGE_LAYER)
    return computed_by(_recasting, large if applies else ())


def _recasting(layer: Any, states: Tensor) -> Tensor:
    apply: Any = _Recast.apply
    output: Tensor = apply(states.to(computing_type(layer)), layer.weight, layer.bias)
    return output


class _Recast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return linear(states, weight.to(states.dtype), bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), needs, [given] = ctx.saved_tensors, ctx.needs_input_grad, gradients
        return (
            given @ weight.to(given.dtype) if needs[0] else None,
            given.flatten(0, -2).T @ states.flatten(0, -2) if needs[1] else None,
            given.flatten(0, -2).sum(0) if needs[2] else None,
        )
