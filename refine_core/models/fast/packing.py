"""Several rows as one sequence, which has no padding and holds their common starts once.

The model's own code runs as it is. Only its attention is ours, which gives each token the keys of
its own row. That needs no cache, and so also holds under gradient checkpointing.

Shapes: H = heads, T = positions, D = a head's width.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from refine_core.models.fast import varlen
from refine_core.models.transfer import indices_on

logger = logging.getLogger(__name__)

ARCHITECTURES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"}
)
"""Their tokens meet in plain attention only, and their logits are the output layer's as they are.
The tests run each one."""
_FEW_SHARED = 4
_SHORT_ROW = 384
"""Up to this length, a CPU's attention is faster in fp32 than in bf16."""

Attend = Callable[[Any, Tensor, Tensor, Tensor, float, float | None], Tensor]
"""From a layer, its queries, keys and values as BHTD, dropout and scale, to its output as BTHD."""


def can_pack(model: Any) -> bool:
    """Says once why a causal model does not fit."""
    if model.config.is_encoder_decoder:
        return False
    if cause := _misfit(model.config):
        _say_once(f"This {model.config.model_type} model takes the slower, padded path: {cause}.")
    return not cause


def _misfit(config: Any) -> str | None:
    text = config.get_text_config()
    has_window = getattr(text, "sliding_window", None)
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention"] * bool(has_window))
    if kinds & {"sliding_attention", "chunked_attention"}:
        return "its attention has a sliding window"
    if kinds - {"full_attention"}:
        return "it has recurrent or other layers beside attention"
    if config.model_type not in ARCHITECTURES or not config.__module__.startswith("transformers."):
        return "packing has not been tested on its architecture"
    if (kernel := config._attn_implementation) != "sdpa":
        return f"its attention kernel is {kernel}, not sdpa"
    return None


@cache
def _say_once(message: str) -> None:
    logger.info(message)


def inputs_for(attend: Attend, ids_BT: Tensor, positions_BT: Tensor) -> dict[str, Any]:
    """transformers makes no mask of its own if it is given one of four dimensions."""
    return {
        "input_ids": ids_BT,
        "position_ids": positions_BT,
        "attention_mask": ids_BT.new_empty((1, 1, 0, 0), dtype=torch.bool),
        "use_cache": False,
        "attend": attend,
    }


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
) -> tuple[Tensor, None]:
    if (attend := named.pop("attend", None)) is None:
        return sdpa_attention_forward(layer, query, key, value, *rest, **named)
    # Under autocast, the rotation has made the first two fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return attend(layer, query, key, value, named["dropout"], named["scaling"]), None


AttentionInterface.register("sdpa", _attention)


class Pack:
    """In sorted order, a row shares the most with the one before it, and adds only the rest."""

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.places: list[list[int]] = [[] for _ in rows]
        """Where each row's tokens are in the sequence."""
        self._shared: list[int] = []
        self._added: list[int] = []
        ids: list[int] = []
        positions: list[int] = []
        last: Sequence[int] = ()
        places: list[int] = []
        self._order = sorted(range(len(rows)), key=lambda i: tuple(rows[i]))
        for i in self._order:
            pairs = zip(last, row := rows[i], strict=False)
            shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            places = [*places[:shared], *range(len(ids), len(ids) + len(row) - shared)]
            ids += row[shared:]
            positions += range(shared, len(row))
            self._shared.append(shared)
            self._added.append(len(row) - shared)
            self.places[i], last = places, row
        self._ids_1T, self._positions_1T = indices_on([[ids], [positions]], device)

    def inputs(self, attend: Attend | None = None) -> dict[str, Any]:
        return inputs_for(attend or self.attend, self._ids_1T, self._positions_1T)

    def attend(
        self, _: Any, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor:
        if varlen.has_kernel(query, key, value, dropout):
            return self._varlen_rows.attend(query, key, value, scale)
        rows = zip(query.split(self._added, 2), self._rows(key), self._rows(value), strict=True)
        outputs = [causal_attention(*row, dropout, scale) for row in rows if row[0].shape[2]]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    @cached_property
    def _varlen_rows(self) -> varlen.VarlenRows:
        rows = zip(self._order, self._added, strict=True)
        places = [self.places[i] for i, added in rows if added]
        return varlen.VarlenRows(places, [*filter(None, self._added)], self._ids_1T.device)

    def _rows(self, packed_1HTD: Tensor) -> Iterator[Tensor]:
        row_1HTD = packed_1HTD
        for shared, added in zip(self._shared, packed_1HTD.split(self._added, 2), strict=True):
            yield (row_1HTD := torch.cat([row_1HTD[:, :, :shared], added], 2) if shared else added)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """From BHTD to BHTD. The queries are those of the last keys."""
    attend = _causal_on_gpu if query.is_cuda else _causal_on_cpu
    return attend(query, key, value, dropout, scale)


def _causal_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """The bias holds no mask. It tells the kernel where the diagonal is."""
    if (group := query.shape[1] // key.shape[1]) > 1:  # The fp32 kernel takes no grouped heads.
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    bias = causal_lower_right(query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, bias, dropout_p=dropout, scale=scale)


def _causal_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
) -> Tensor:
    """Its kernel's diagonal always starts at the first key, so a long shared start needs a mask."""
    own, whole = query.shape[2], key.shape[2]
    if query.dtype == torch.bfloat16 and whole <= _SHORT_ROW:
        with torch.autocast("cpu", enabled=False):
            output = _causal_on_cpu(query.float(), key.float(), value.float(), dropout, scale)
        return output.to(query)
    how: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": True}
    if (shared := whole - own) * _FEW_SHARED <= own:
        # Without a mask the kernel skips the future, which saves more than a few idle queries cost.
        query = pad(query, (0, 0, shared, 0)) if shared else query
        output = scaled_dot_product_attention(query, key, value, is_causal=True, **how)
        return output[:, :, shared:] if shared else output
    seen_TT = query.new_ones((own, whole), dtype=torch.bool).tril(shared)
    return scaled_dot_product_attention(query, key, value, seen_TT, **how)
