"""The keys and values of rows that are being sampled, written in place.

Shapes: B = rows, H = heads, T = positions, D = a head's width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_ROOM = 128


class Cache:
    """Rows are padded on the left, so that all write their next token to one place."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._end, self._rows = max(lengths), len(lengths)
        self._starts_B = self._end - torch.tensor(lengths, device=device)
        self._layers: dict[Any, Tensor] = {}
        """Each has its keys and values, as 2BHTD."""
        self._start = 0
        self._seen_B11T: Tensor | None = None

    def fill(self, layer: Any, rows: Sequence[int], places: Sequence[Tensor], both: Tensor) -> None:
        """`both` has a layer's packed keys and values, as 2HTD."""
        for row, places_T in zip(rows, places, strict=True):
            stored = self._stored(layer, both)
            stored[:, row, :, self._end - len(places_T) : self._end] = both[:, :, places_T]

    def advance(self) -> Tensor:
        """Make room for a token in each row, and return their positions."""
        self._end += 1
        self._start = int(self._starts_B.min())
        places_T = torch.arange(self._start, self._end, device=self._starts_B.device)
        seen_BT = places_T >= self._starts_B[:, None]
        self._seen_B11T = None if seen_BT.all() else seen_BT[:, None, None]
        return (self._end - 1 - self._starts_B)[:, None]

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, _: float, scale: float | None
    ) -> Tensor:
        keys, values = self._stored(layer, key)[:, : len(key), :, self._start : self._end]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The heads that share keys pass as several queries of one head.
        grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
        output = scaled_dot_product_attention(grouped, keys, values, self._seen_B11T, scale=scale)
        return output.reshape(len(query), 1, query.shape[1], -1)

    def select(self, rows: list[int]) -> None:
        """Keep only these rows, in this order. One that keeps its place costs nothing."""
        self._starts_B = self._starts_B[rows]
        if moved := [place for place, row in enumerate(rows) if place != row]:
            for stored in self._layers.values():
                stored[:, moved] = stored[:, [rows[place] for place in moved]]
        self._rows = len(rows)

    def _stored(self, layer: Any, like: Tensor) -> Tensor:
        """It grows in blocks, since room for the longest allowed answer is seldom needed."""
        stored = self._layers.get(layer)
        if stored is None:
            stored = like.new_zeros(2, self._rows, like.shape[1], self._end + _ROOM, like.shape[3])
        elif stored.shape[3] < self._end:
            stored = pad(stored[:, : self._rows], (0, 0, 0, _ROOM))
        self._layers[layer] = stored
        return stored
