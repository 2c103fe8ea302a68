"""Cheaper ways to compute a linear layer, which stand in for its own for a while.

Shapes: N = tokens, D = the model's width, V = vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_FEW_ROWS = range(2, 129)
_CHUNK_TOKENS = 1024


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


@contextmanager
def for_few_rows(model: Any) -> Iterator[None]:
    """In fp32, a CPU multiplies a few rows by a weight far faster with the weight on the left."""
    applies = model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    layers = filter(is_plain, model.modules() if applies else ())
    with computed_by(_weight_first, (x for x in layers if x.weight.dtype == torch.float32)):
        yield


def _weight_first(layer: Any, states: Tensor) -> Tensor:
    if states.numel() // layer.in_features not in _FEW_ROWS:
        return torch.nn.functional.linear(states, layer.weight, layer.bias)
    output = torch.mm(layer.weight, states.reshape(-1, layer.in_features).T).T.contiguous()
    output = output if layer.bias is None else output.add_(layer.bias)
    return output.view(*states.shape[:-1], -1)


def picking(targets_N: Tensor, temperature: float) -> Callable[[Any, Tensor], Tensor]:
    """For an output layer without a bias. In place of its logits, each token gets two numbers: its
    target's log-probability, and 1 if no token is likelier."""

    def forward(layer: Any, states_1ND: Tensor) -> Tensor:
        device, dtype = states_1ND.device.type, layer.weight.dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        apply: Any = _Picked.apply
        picked_N2: Tensor = apply(states_1ND[0].to(dtype), layer.weight, targets_N, temperature)
        return picked_N2[None]

    return forward


class _Picked(torch.autograd.Function):
    """Only one chunk's logits exist at a time. The backward pass starts with the last chunk, whose
    logits are still there, and computes the others' again."""

    @staticmethod
    def forward(
        ctx: Any, states_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, temperature: float
    ) -> Tensor:
        ctx.save_for_backward(states_ND, weight_VD, targets_N)
        ctx.temperature, weight_VD, picked = temperature, weight_VD.to(states_ND.dtype), []
        for part in _chunks(len(targets_N)):
            ctx.odds_NV = gaps_NV = None  # Frees the last chunk's.
            gaps_NV = _gaps(states_ND[part], weight_VD, temperature)
            gap_N = gaps_NV.gather(1, targets_N[part, None])[:, 0]
            ctx.odds_NV = gaps_NV.exp_()
            picked.append(torch.stack([gap_N - ctx.odds_NV.sum(1).log(), gap_N == 0], 1))
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        states_ND, stored_VD, targets_N = ctx.saved_tensors
        weight_VD, for_picked_N1 = stored_VD.to(states_ND.dtype), gradients[0][:, :1]
        for_states_ND, for_weight_VD = torch.empty_like(states_ND), None
        for part in reversed(_chunks(len(targets_N))):
            slopes_NV, ctx.odds_NV = ctx.odds_NV, None
            if slopes_NV is None:
                slopes_NV = _gaps(states_ND[part], weight_VD, ctx.temperature).exp_()
            scale_N1 = for_picked_N1[part] / ctx.temperature
            slopes_NV.mul_(-scale_N1 / slopes_NV.sum(1, keepdim=True))
            slopes_NV = slopes_NV.scatter_add_(1, targets_N[part, None], scale_N1).to(weight_VD)
            for_states_ND[part] = slopes_NV @ weight_VD
            if ctx.needs_input_grad[1]:
                term_VD = (slopes_NV.T @ states_ND[part]).float()
                for_weight_VD = term_VD if for_weight_VD is None else for_weight_VD.add_(term_VD)
        return for_states_ND, for_weight_VD, None, None


def _chunks(tokens: int) -> list[slice]:
    """The last is a full one."""
    return [slice(max(0, end - _CHUNK_TOKENS), end) for end in range(tokens, 0, -_CHUNK_TOKENS)][
        ::-1
    ]


def _gaps(states_ND: Tensor, weight_VD: Tensor, temperature: float) -> Tensor:
    """How far each logit is below the highest."""
    logits_NV = (states_ND @ weight_VD.T).float()
    logits_NV.sub_(logits_NV.amax(1, keepdim=True))
    return logits_NV if temperature == 1 else logits_NV.div_(temperature)
