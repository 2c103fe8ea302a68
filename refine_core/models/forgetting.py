"""Forgetful causal masking: each query is denied a random few of the tokens before it.

Shapes: B = rows, T = positions.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from refine_core.errors import InputError
from refine_core.models.transfer import to_device

logger = logging.getLogger(__name__)

_KERNELS = ("sdpa", "eager")
_PROBE_TOKENS = 8


@dataclass(frozen=True)
class Forgetting:
    """One row's draw, which so does not depend on its batch, its rank or its device."""

    ratio: float
    seed: int

    def visible(self, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return visible(torch.rand(length, length, generator=generator), self.ratio)


def visible(draws_TT: Tensor, ratio: float) -> Tensor:
    """Which keys each query sees. The first token and its own are never hidden."""
    seen_TT = (draws_TT >= ratio).fill_diagonal_(True)
    seen_TT[:, 0] = True
    return seen_TT.tril()


def attention_mask(
    model: Any, drawn: Sequence[Forgetting | None], lengths: Sequence[int], device: torch.device
) -> Any:
    """For rows that are padded on the right; None if none of them forgets."""
    if not any(drawn):
        return None
    width = max(lengths)
    seen_BTT = torch.ones(len(drawn), width, width, dtype=torch.bool)
    for seen_TT, own, length in zip(seen_BTT, drawn, lengths, strict=True):
        if own:
            seen_TT[:length, :length] = own.visible(length)
    return mask_for(model, to_device(seen_BTT, device))


def mask_for(model: Any, seen_BTT: Tensor) -> Any:
    """The model's own masks less what is not seen, so that a sliding window still holds."""
    inner = getattr(model, "module", model)  # DDP and DeepSpeed wrap the model.
    like_BT0 = seen_BTT.new_empty((*seen_BTT.shape[:2], 0), dtype=inner.dtype)
    return create_masks_for_generate(
        inner.config, like_BT0, None, None, and_mask_function=lambda b, _, i, j: seen_BTT[b, i, j]
    )


@torch.no_grad()
def prepare_model(model: Any, name: str, key: str) -> None:
    """Give the model a kernel that takes a mask, and see that the mask does its work there.

    `key` is the setting that turns masking off.
    """
    if (kernel := model.config._attn_implementation) not in _KERNELS:
        other = "sdpa" if model._supports_sdpa else "eager"
        model.set_attn_implementation(other)
        logger.info(
            f"The attention kernel {kernel} cannot take a mask for each query. Using {other}."
        )
    try:
        cause = _fault(model)
    except Exception as error:  # Each architecture fails in its own way.
        cause = str(error).partition("\n")[0] or type(error).__name__
    if cause:
        raise InputError(f"{name} cannot take a forgetful mask ({cause}). Set {key} to 0.")


def _fault(model: Any) -> str | None:
    """Two rows differ in one token, which all later queries are denied."""
    ids_BT = torch.arange(1, _PROBE_TOKENS + 1, device=model.device).repeat(2, 1)
    ids_BT[1, 1] = _PROBE_TOKENS + 1
    seen_BTT = ids_BT.new_ones((2, _PROBE_TOKENS, _PROBE_TOKENS), dtype=torch.bool)

    def last_logits(mask: Any) -> Tensor:
        logits_BTV: Tensor = model(input_ids=ids_BT, attention_mask=mask, use_cache=False).logits
        return logits_BTV[:, -1].float()

    plain_BV, whole_BV = last_logits(None), last_logits(mask_for(model, seen_BTT))
    seen_BTT[:, 2:, 1] = False
    hidden_BV = last_logits(mask_for(model, seen_BTT))
    # Two kernels round differently, most of all in bf16.
    if (whole_BV - plain_BV).norm() > 0.1 * plain_BV.norm():
        return "a mask that hides nothing changes its output"
    if (hidden_BV[0] - hidden_BV[1]).norm() > 0.1 * (plain_BV[0] - plain_BV[1]).norm():
        return "a hidden token still reaches it, as through a recurrent layer"
    return None
