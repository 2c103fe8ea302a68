"""The keys and values of rows that are being sampled, each in a slot, and written in place.

Shapes: S = slots, B = rows, H = heads, T = positions, D = a head's width.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from refine_core.models.fast.packing import Attend, causal_attention
from refine_core.models.transfer import indices_on

_BLOCK = 128
_MOST_PADDED = 1.3


class Prefill(NamedTuple):
    """A slot takes `shared` tokens from the slot `donor`, and the model reads it up to `end`."""

    slot: int
    donor: int
    shared: int
    end: int


def joined(prefilling: Attend, length: int, decoding: Attend) -> Attend:
    """For one sequence: `length` tokens of prompts, and then a token for each running row."""

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *how: Any) -> Tensor:
        first = prefilling(
            layer, query[:, :, :length], key[:, :, :length], value[:, :, :length], *how
        )
        query, key, value = (x[:, :, length:].transpose(0, 2) for x in (query, key, value))
        return torch.cat([first, decoding(layer, query, key, value, *how).transpose(0, 1)], 1)

    return attend


class Cache:
    def __init__(self, slots: int, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._layers: dict[Any, Tensor] = {}
        """Each has its keys and values, as 2SHTD."""

    def prefilling(self, rows: Sequence[Prefill]) -> Attend:
        """For the rows' new tokens as one sequence. A row may be the donor of a later one."""
        added, longest = [row.end - row.shared for row in rows], max(row.end for row in rows)

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *how: Any) -> Tensor:
            stored, outputs = self._stored(layer, key, longest), []
            parts = query.split(added, 2), torch.cat([key, value]).split(added, 2)
            for (slot, donor, shared, end), own, both in zip(rows, *parts, strict=True):
                if donor != slot:
                    stored[:, slot, :, :shared] = stored[:, donor, :, :shared]
                if end > shared:
                    stored[:, slot, :, shared:end] = both
                    keys, values = stored[:, slot : slot + 1, :, :end]
                    outputs.append(causal_attention(own, keys, values, *how).transpose(1, 2))
            return torch.cat(outputs, 1)

        return attend

    def copy(self, rows: Sequence[Prefill]) -> None:
        """For rows that add nothing to what their donors hold."""
        for stored in self._layers.values():
            for slot, donor, shared, _ in (row for row in rows if row.slot != row.donor):
                stored[:, slot, :, :shared] = stored[:, donor, :, :shared]

    def decoding(self, lengths: Sequence[int], is_live: Sequence[bool], invariant: bool) -> Attend:
        """For one more token in each of the first slots, which hold `lengths` tokens.

        If one call would read much padding on a CPU, neighbours of like length share one. With
        `invariant` they always do, so that a row's own length alone sets how far its call reads.
        """
        slots_B, ends_B = indices_on([range(len(lengths)), lengths], self._device)
        is_uneven = max(lengths) * len(lengths) > _MOST_PADDED * sum(lengths)
        splits = invariant or (is_uneven and self._device.type == "cpu")

        def kind(slot: int) -> tuple[bool, int]:
            return is_live[slot], lengths[slot] // _BLOCK if splits and is_live[slot] else 0

        calls: list[tuple[slice, int, Tensor | None]] = []
        for (live, block), group in groupby(range(len(lengths)), kind):
            slots = [*group]
            own = slice(slots[0], slots[-1] + 1)
            width = (block + 1) * _BLOCK if invariant else max(lengths[own]) + 1
            seen_B11T = None
            if live and (invariant or min(lengths[own]) + 1 < width):
                places_T = torch.arange(width, device=self._device)
                seen_B11T = (places_T <= ends_B[own, None])[:, None, None]
            calls.append((own, width if live else 0, seen_B11T))

        def attend(
            layer: Any, query: Tensor, key: Tensor, value: Tensor, _: float, scale: float | None
        ) -> Tensor:
            stored = self._stored(layer, key, max(lengths) + 1)
            stored[:, slots_B, :, ends_B] = torch.stack([key[:, :, 0], value[:, :, 0]], 1)
            # The heads that share keys pass as several queries of one head.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
            outputs = []
            for own, width, seen_B11T in calls:
                keys, values = stored[:, own, :, :width]
                outputs.append(
                    scaled_dot_product_attention(grouped[own], keys, values, seen_B11T, scale=scale)
                    if width
                    else torch.zeros_like(grouped[own])
                )
            output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            return output.reshape(len(query), 1, query.shape[1], -1)

        return attend

    def swap(self, slots: Sequence[int], others: Sequence[int], length: int) -> None:
        here, there = indices_on([[*slots, *others], [*others, *slots]], self._device)
        for stored in self._layers.values():
            stored[:, here, :, :length] = stored[:, there, :, :length]

    def _stored(self, layer: Any, like: Tensor, length: int) -> Tensor:
        """It grows in blocks, since room for the longest allowed answer is seldom needed."""
        stored, room = self._layers.get(layer), -(-length // _BLOCK) * _BLOCK
        if stored is None:
            stored = like.new_zeros(2, self._slots, like.shape[1], room, like.shape[3])
        elif stored.shape[3] < room:
            stored = pad(stored, (0, 0, 0, room - stored.shape[3]))
        self._layers[layer] = stored
        return stored
