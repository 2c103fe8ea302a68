"""A forward pass for each new token, of a causal or an encoder-decoder model.

Shapes: B = rows, T = positions, V = vocabulary.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from refine_core.models.fast.kv_cache import Cache
from refine_core.models.fast.packing import Pack, can_pack, inputs_for

Ids = tuple[int, ...]
Next = tuple[Tensor, Tensor | None]
"""Each row's logits for its next token and, if the model has a value head, its value."""

_PACK_TOKENS = 2048


class Reader(Protocol):
    """A batch of prompts, and what a model has read of them."""

    def step(self) -> Next: ...

    def select(self, rows: list[int]) -> None:
        """Go on with these rows only, in this order."""

    def append(self, tokens_B: Tensor) -> None: ...


class _PackedReader:
    """Reads all but each prompt's last token in packs, and that one as the first step."""

    def __init__(self, model: Any, prompts: Sequence[Ids]) -> None:
        self._model, starts = model, [prompt[:-1] for prompt in prompts]
        self._cache = Cache([*map(len, starts)], model.device)
        self._ids_B1 = torch.tensor([prompt[-1:] for prompt in prompts], device=model.device)
        for rows in _packs(starts):
            self._read(Pack([starts[row] for row in rows], model.device), rows)

    def _read(self, pack: Pack, rows: list[int]) -> None:
        places = [self._ids_B1.new_tensor(own) for own in pack.places]

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *how: Any) -> Tensor:
            self._cache.fill(layer, rows, places, torch.cat([key, value]))
            return pack.attend(layer, query, key, value, *how)

        self._model(**pack.inputs(attend), logits_to_keep=1)

    def step(self) -> Next:
        inputs = inputs_for(self._cache.attend, self._ids_B1, self._cache.advance())
        return _last(self._model(**inputs))

    def select(self, rows: list[int]) -> None:
        self._cache.select(rows)

    def append(self, tokens_B: Tensor) -> None:
        self._ids_B1 = tokens_B[:, None]


def _packs(rows: Sequence[Ids]) -> Iterator[list[int]]:
    """The numbers of rows that are not empty. Equal ones stay together, and count once."""
    pack: list[int] = []
    tokens = 0
    for row, equal in groupby(sorted(range(len(rows)), key=rows.__getitem__), rows.__getitem__):
        if tokens and tokens + len(row) > _PACK_TOKENS:
            yield pack
            pack, tokens = [], 0
        pack += equal if row else ()
        tokens += len(row)
    if pack:
        yield pack


class _PaddedReader:
    """On transformers' own cache. The first step reads equal prompts once."""

    def __init__(self, model: Any, prompts: Sequence[Ids]) -> None:
        self._model, self._device = model, model.device
        self._cache: Any = None
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        self._copies = [places[prompt] for prompt in prompts]
        self._start([*places])

    def _start(self, prompts: list[Ids]) -> None:
        self._ids_BT, self._mask_BT = _padded(prompts, self._device, on_left=True)

    def step(self) -> Next:
        is_first = self._cache is None
        output = self._model(**self._inputs(), cache=self._cache, use_cache=True)
        self._cache, (logits_BV, values_B) = output.cache, _last(output)
        if not is_first:
            return logits_BV, values_B
        self.select(rows := self._copies)
        return logits_BV[rows], None if values_B is None else values_B[rows]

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


class _Seq2SeqReader(_PaddedReader):
    """The encoder runs once. The mask is its own, since the decoder's rows have one length."""

    def __init__(self, model: Any, prompts: Sequence[Ids], begun: int) -> None:
        self._begun = begun
        super().__init__(model, prompts)

    def _start(self, prompts: list[Ids]) -> None:
        model, cuts = self._model, [(p, len(p) - self._begun) for p in prompts]
        super()._start([(start_token(model), *p[cut:]) for p, cut in cuts])
        ids_BT, self._mask_BT = _padded([p[:cut] for p, cut in cuts], self._device, on_left=False)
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
    """Yield readers, each with the prompts of its rows.

    An encoder reads a prompt up to its last end token, and the decoder continues the rest.
    """
    if can_pack(model):
        yield _PackedReader(model, prompts), prompts
        return
    if not model.config.is_encoder_decoder:
        yield _PaddedReader(model, prompts), prompts
        return
    ends = model.generation_config.eos_token_id
    by_rest: dict[int, list[Ids]] = {}
    for prompt in prompts:
        rest = next((i for i, token in enumerate(reversed(prompt)) if token in ends), 0)
        by_rest.setdefault(rest, []).append(prompt)
    for rest, group in by_rest.items():
        yield _Seq2SeqReader(model, group, rest), group


def start_token(model: Any) -> int:
    own = model.generation_config.decoder_start_token_id
    return int(model.config.decoder_start_token_id if own is None else own)


def _last(output: Any) -> Next:
    value_BT = getattr(output, "value", None)
    return output.logits[:, -1], None if value_BT is None else value_BT[:, -1]


def _padded(rows: Sequence[Ids], device: torch.device, on_left: bool) -> tuple[Tensor, Tensor]:
    width = max(map(len, rows))

    def pad(row: Sequence[int]) -> list[int]:
        padding = [0] * (width - len(row))
        return [*padding, *row] if on_left else [*row, *padding]

    ids, mask = [pad(row) for row in rows], [pad([1] * len(row)) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
