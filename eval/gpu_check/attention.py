"""Packed attention against attention that is written out, in values and gradients.

Shapes: H = heads, T = positions, D = a head's width.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch import Tensor

from eval.gpu_check.harness import Figures, require
from eval.gpu_check.models import Shape
from refine_core.models.fast import varlen
from refine_core.models.fast.packing import Pack
from refine_core.models.loading import device

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}
_SCALE = 0.11
"""No kernel's default, so one that ignores it fails."""
_PROMPT = [1] * 150
ROWS = [[*_PROMPT, *[5] * 140], [9] * 33, [*_PROMPT, 3], _PROMPT[:7], [*_PROMPT, 5, 5, 4, 4], [8]]
ROWS += [ROWS[0], [1, 1, *[2] * 40]]
"""Long and short shared starts, one within another, a row that adds one token, and one none."""


def written_out(query: Tensor, key: Tensor, value: Tensor, seen_TT: Tensor, scale: float) -> Tensor:
    """From THD to THD, in fp32. Neighbouring heads of the queries share one of the keys."""
    group = query.shape[1] // key.shape[1]
    key, value = (x.float().repeat_interleave(group, 1) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores_HTT = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
        weights_HTT = scores_HTT.masked_fill(~seen_TT, -torch.inf).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights_HTT, value)


def reference_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    scale: float | None,
    window_size: tuple[int, int],
    enable_gqa: bool,
) -> Tensor:
    """What torch's `varlen_attn` asks for and computes, for a machine that cannot run it."""
    require(window_size == (-1, 0), "the kernel's window is not causal")
    require(enable_gqa or query.shape[1] == key.shape[1], "the kernel was not told of groups")
    require(all(x.stride(2) == 1 for x in (query, key, value)), "a head is not contiguous")
    for starts, packed, most in ((cu_seq_q, query, max_q), (cu_seq_k, key, max_k)):
        require(starts.dtype == torch.int32 and starts.is_contiguous(), "the starts are not int32")
        require([*starts[[0, -1]]] == [0, len(packed)], "the rows do not cover the pack")
        require(all(0 < size <= most for size in starts.diff()), "a row is empty or too long")
    outputs, scale = [], query.shape[2] ** -0.5 if scale is None else scale
    for (a, b), (c, d) in zip(*(pairwise(x.tolist()) for x in (cu_seq_q, cu_seq_k)), strict=True):
        seen_TT = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
        outputs.append(written_out(query[a:b], key[c:d], value[c:d], seen_TT, scale))
    return torch.cat(outputs).to(query.dtype)


@contextmanager
def counted_kernel() -> Iterator[Mock]:
    """Yield what counts the variable-length calls. On a CPU, they go to `reference_kernel`."""
    kernel: Any = vars(varlen)["varlen_attn"]
    with ExitStack() as stack:
        if device().type == "cpu":
            kernel = reference_kernel
            stack.enter_context(patch.object(varlen, "has_kernel", return_value=True))
        yield stack.enter_context(patch.object(varlen, "varlen_attn", wraps=kernel))


def gaps(rows: Sequence[Sequence[int]], shape: Shape, dtype: torch.dtype) -> Figures:
    """How far a pack's attention and its gradients are off, each as a share of its norm."""
    pack, config = Pack(rows, place := device()), shape.config()
    length = pack.inputs()["input_ids"].shape[1]
    seen_TT = torch.zeros(length, length, dtype=torch.bool)
    for own_T in (torch.tensor(places, dtype=torch.long) for places in pack.places):
        seen_TT[own_T[:, None], own_T] = own_T[:, None] >= own_T
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    generator = torch.Generator().manual_seed(0)
    slopes_THD, query, key, value = (
        torch.randn(length, count, config.head_dim, generator=generator).to(place, dtype)
        for count in (heads, heads, key_heads, key_heads)
    )
    given = [x.requires_grad_() for x in (query, key, value)]
    query_1HTD, key_1HTD, value_1HTD = (x.transpose(0, 1)[None] for x in given)
    packed_THD = pack.attend(None, query_1HTD, key_1HTD, value_1HTD, 0.0, _SCALE)[0]
    found, expected = (
        [output, *torch.autograd.grad((output.float() * slopes_THD).sum(), given)]
        for output in (packed_THD, written_out(query, key, value, seen_TT.to(place), _SCALE))
    )
    names = ("output", "queries' gradient", "keys' gradient", "values' gradient")
    return {
        name: ((ours.float() - plain.float()).norm() / plain.float().norm().clamp(min=1)).item()
        for name, ours, plain in zip(names, found, expected, strict=True)
    }


def in_one_call(shape: Shape) -> Figures:
    """With shared starts, and with none, where no keys are copied."""
    with counted_kernel() as kernel:
        found = [gaps(rows, shape, torch.bfloat16) for rows in (ROWS, ROWS[:2])]
    require(kernel.call_count == 2, f"two packs made {kernel.call_count} variable-length calls")
    return {"largest gap": max(_largest(each, torch.bfloat16) for each in found)}


def row_by_row(shape: Shape) -> Figures:
    """The variable-length kernel takes no fp32."""
    return {"largest gap": _largest(gaps(ROWS, shape, torch.float32), torch.float32)}


def _largest(found: Figures, dtype: torch.dtype) -> float:
    for name, gap in found.items():
        require(gap <= _TOLERANCES[dtype], f"the {name} is off by {gap:.2%}")
    return max(found.values())
