"""The log-probabilities of given tokens, without the logits of all.

Shapes: N = tokens, D = the model's width, V = vocabulary, P = a part of it, K = parts.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from refine_core.models.fast.layers import computing_type

# A CPU's part fits its cache. On a GPU, it matters more that the calls are few.
_CPU_PART, _GPU_PART = 2048, 16384
_KEPT_LOGITS = 2**26


def picking(
    targets_N: Tensor, temperature: float, entropy: bool = False
) -> Callable[[Any, Tensor], Tensor]:
    """For an output layer without a bias. In place of its logits, each token gets two numbers: its
    target's log-probability, and 1 if no token is likelier. With `entropy`, that is a third."""

    def forward(layer: Any, states_1ND: Tensor) -> Tensor:
        apply: Any = _Picked.apply
        states_ND = states_1ND[0].to(computing_type(layer))
        room = _KEPT_LOGITS if torch.is_grad_enabled() else 0
        picked: Tensor = apply(states_ND, layer.weight, targets_N, temperature, room, entropy)
        return picked[None]

    return forward


class _Picked(torch.autograd.Function):
    """Goes through the vocabulary in parts, so that the full logits never exist. The first parts'
    are kept for the backward pass, as far as there is room, and the others computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        states_ND: Tensor,
        weight_VD: Tensor,
        targets_N: Tensor,
        temperature: float,
        room: int,
        entropy: bool,
    ) -> Tensor:
        ctx.kept, own, best, totals, means = {}, [], [], [], []
        for part, places_N1, is_here_N1 in _parts(targets_N, len(weight_VD)):
            logits_NP = states_ND @ weight_VD[part].to(states_ND.dtype).T
            if any(ctx.needs_input_grad) and part.stop * len(targets_N) <= room:
                ctx.kept[part.start] = logits_NP
            own.append(logits_NP.gather(1, places_N1) * is_here_N1)
            best.append(logits_NP.amax(1, keepdim=True).float())
            totals.append((odds_NP := _odds(logits_NP, best[-1], temperature)).sum(1, keepdim=True))
            if entropy:
                means.append(odds_NP.mul_(logits_NP).sum(1, keepdim=True) / totals[-1])
        own_N1, best_NK = torch.cat(own, 1).float().sum(1, keepdim=True), torch.cat(best, 1)
        best_N1 = best_NK.amax(1, keepdim=True)
        totals_NK = torch.cat(totals, 1) * _odds(best_NK, best_N1, temperature)
        total_N1 = totals_NK.sum(1, keepdim=True)
        ctx.save_for_backward(states_ND, weight_VD, targets_N, best_N1, total_N1)
        ctx.temperature = temperature
        found = [(own_N1 - best_N1) / temperature - total_N1.log(), own_N1 == best_N1]
        if entropy:
            mean_N1 = (torch.cat(means, 1) * totals_NK).sum(1, keepdim=True) / total_N1
            found.append((best_N1 - mean_N1) / temperature + total_N1.log())
        return torch.cat(found, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states_ND, weight_VD, targets_N, best_N1, total_N1 = ctx.saved_tensors
        scale_N1 = gradients[0][:, :1] / ctx.temperature
        for_states_ND = torch.zeros_like(states_ND, dtype=torch.float32)
        for_weight_VD = torch.empty_like(weight_VD) if ctx.needs_input_grad[1] else None
        for part, places_N1, is_here_N1 in _parts(targets_N, len(weight_VD)):
            weight_PD = weight_VD[part].to(states_ND.dtype)
            if (logits_NP := ctx.kept.pop(part.start, None)) is None:
                logits_NP = states_ND @ weight_PD.T
            slopes_NP = _odds(logits_NP, best_N1, ctx.temperature).mul_(-scale_N1 / total_N1)
            slopes_NP = slopes_NP.scatter_add_(1, places_N1, scale_N1 * is_here_N1).to(weight_PD)
            for_states_ND += slopes_NP @ weight_PD
            if for_weight_VD is not None:
                for_weight_VD[part] = slopes_NP.T @ states_ND
        return for_states_ND, for_weight_VD, None, None, None, None


def _parts(targets_N: Tensor, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each part, each target's place in it, and whether it is there at all."""
    size = _GPU_PART if targets_N.is_cuda else _CPU_PART
    for start in range(0, vocabulary, size):
        end, targets_N1 = min(start + size, vocabulary), targets_N[:, None]
        nearest_N1 = targets_N1.clamp(start, end - 1)
        yield slice(start, end), nearest_N1 - start, nearest_N1 == targets_N1


def _odds(logits_NP: Tensor, best_N1: Tensor, temperature: float) -> Tensor:
    """Beside the best token's, in fp32."""
    gaps_NP = logits_NP.to(torch.float32, copy=True).sub_(best_N1)
    return (gaps_NP if temperature == 1 else gaps_NP.div_(temperature)).exp_()
