"""A forward pass for each new token, of a causal or an encoder-decoder model.

Shapes: B = rows, T = positions, V = vocabulary.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Ids = tuple[int, ...]


class Reader:
    """A batch of prompts for a causal model, and what it has read of them."""

    def __init__(self, model: Any, prompts: Sequence[Ids]) -> None:
        self._model, self._device = model, model.device
        self._cache: Any = None
        self._ids_BT, self._mask_BT = _padded(prompts, model.device, on_left=True)

    def step(self) -> tuple[Tensor, Tensor | None]:
        """Return the next token's logits and, if the model has a value head, its values."""
        output = self._model(**self._inputs(), cache=self._cache, use_cache=True)
        self._cache, value_BT = output.cache, getattr(output, "value", None)
        return output.logits[:, -1], None if value_BT is None else value_BT[:, -1]

    def select(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._mask_BT = self._mask_BT[index]

    def append(self, tokens_B: Tensor) -> None:
        self._ids_BT = tokens_B[:, None]
        self._mask_BT = torch.nn.functional.pad(self._mask_BT, (0, 1), value=1)

    def _inputs(self) -> dict[str, Any]:
        positions_BT = (self._mask_BT.cumsum(1) - 1).clamp(min=0)[:, -self._ids_BT.shape[1] :]
        return {
            "input_ids": self._ids_BT,
            "attention_mask": self._mask_BT,
            "position_ids": positions_BT,
            "logits_to_keep": 1,
        }


class _Seq2SeqReader(Reader):
    """The encoder runs once. The mask is its own, since the decoder's rows have one length."""

    def __init__(self, model: Any, sources: Sequence[Ids], begun: Sequence[Ids]) -> None:
        super().__init__(model, [(start_token(model), *ids) for ids in begun])
        ids_BT, self._mask_BT = _padded(sources, model.device, on_left=False)
        self._encoded = model.get_encoder()(input_ids=ids_BT, attention_mask=self._mask_BT)[0]

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self._encoded = self._encoded[rows]

    def append(self, tokens_B: Tensor) -> None:
        self._ids_BT = tokens_B[:, None]

    def _inputs(self) -> dict[str, Any]:
        return {
            "encoder_outputs": (self._encoded,),
            "attention_mask": self._mask_BT,
            "decoder_input_ids": self._ids_BT,
        }


def start_reading(model: Any, prompts: Sequence[Ids]) -> Iterator[tuple[Reader, Sequence[Ids]]]:
    """Yield readers, each with the prompts that it has.

    An encoder reads a prompt up to its last end token, and the decoder continues the rest.
    """
    if not model.config.is_encoder_decoder:
        yield Reader(model, prompts), prompts
        return
    ends = model.generation_config.eos_token_id
    by_rest: dict[int, list[Ids]] = {}
    for prompt in prompts:
        rest = next((i for i, token in enumerate(reversed(prompt)) if token in ends), 0)
        by_rest.setdefault(rest, []).append(prompt)
    for rest, group in by_rest.items():
        sources, begun = [p[: len(p) - rest] for p in group], [p[len(p) - rest :] for p in group]
        yield _Seq2SeqReader(model, sources, begun), group


def start_token(model: Any) -> int:
    own = model.generation_config.decoder_start_token_id
    return int(model.config.decoder_start_token_id if own is None else own)


def _padded(rows: Sequence[Ids], device: torch.device, on_left: bool) -> tuple[Tensor, Tensor]:
    width = max(map(len, rows))

    def pad(row: Sequence[int]) -> list[int]:
        padding = [0] * (width - len(row))
        return [*padding, *row] if on_left else [*row, *padding]

    ids, mask = [pad(row) for row in rows], [pad([1] * len(row)) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
