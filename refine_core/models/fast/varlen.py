"""The causal attention of all of a pack's rows in one call of FlashAttention, with no mask.

Shapes: H = heads, T = positions in the pack, K = the keys of all rows, D = a head's width.
"""

from collections.abc import Sequence
from inspect import signature
from itertools import accumulate, chain
from typing import cast

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding

from refine_core.models.transfer import indices_on, to_device

_CAUSAL = (-1, 0)
"""As a window. The kernel aligns it so that a row's last query sees the row's last key."""
_HEAD_MULTIPLE = 8
_TAKES_GROUPED_HEADS = "enable_gqa" in signature(varlen_attn).parameters
"""False in an older torch, which the GPU check may find on a machine."""


def has_kernel(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """torch judges the GPU, the dtype and the heads' size. This call has no dropout, and unlike
    `scaled_dot_product_attention` it does not pad a head."""
    if not (query.is_cuda and _TAKES_GROUPED_HEADS) or dropout or query.shape[3] % _HEAD_MULTIPLE:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


class VarlenRows:
    """Where each row's queries and keys are. It is made once, for all layers."""

    def __init__(
        self, places: Sequence[Sequence[int]], own: Sequence[int], device: torch.device
    ) -> None:
        """A row's keys are at its `places`, and the last `own` of those are its queries.

        Row after row, the queries are the whole pack. Each row has at least one.
        """
        whole = [*map(len, places)]
        starts = torch.tensor([[0, *accumulate(x)] for x in (own, whole)], dtype=torch.int32)
        self._query_starts, self._key_starts = to_device(starts, device)
        self._most_queries, self._most_keys = max(own), max(whole)
        self._places_K = indices_on([*chain(*places)], device) if sum(whole) > sum(own) else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From 1HTD to 1THD."""
        query, key, value = (x.squeeze(0).transpose(0, 1).contiguous() for x in (query, key, value))
        output_THD = varlen_attn(
            query,
            self._of_rows(key),
            self._of_rows(value),
            self._query_starts,
            self._key_starts,
            self._most_queries,
            self._most_keys,
            scale=scale,
            window_size=_CAUSAL,
            enable_gqa=True,
        )
        return cast(Tensor, output_THD)[None]

    def _of_rows(self, packed_THD: Tensor) -> Tensor:
        """Each row gets a copy of what it shares. Unlike indexing, an embedding adds the copies'
        gradients in a fixed order."""
        if self._places_K is None:
            return packed_THD
        return embedding(self._places_K, packed_THD.flatten(1)).view(-1, *packed_THD.shape[1:])
