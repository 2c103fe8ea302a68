"""A forward pass for each new token, of a causal or an encoder-decoder model.

Shapes: B = rows, T = positions, V = vocabulary.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from refine_core.models.fast.kv_cache import Cache, Prefill, joined
from refine_core.models.fast.packing import Attend, can_pack, inputs_for
from refine_core.models.transfer import indices_on

Ids = tuple[int, ...]
Next = tuple[Tensor, Tensor | None]
"""Each row's logits for its next token and, if the model has a value head, its value."""

_PREFILL_TOKENS = 2048


class Row(Protocol):
    @property
    def ids(self) -> list[int]:
        """The prompt, and what has been drawn."""

    @property
    def slot(self) -> int:
        """Its place, if the reader is invariant."""


R = TypeVar("R", bound=Row)


class Reader(Protocol[R]):
    """The running rows, and what a model has read of them."""

    rows: list[R]

    def admit(self, waiting: Collection[R]) -> list[R]:
        """Take the first rows for which there is room, and return them."""

    def step(self, tokens_B: Tensor) -> Next:
        """Read each row's last token."""

    def release(self, ended: Collection[R]) -> None: ...

    def forget(self) -> None:
        """The weights have changed, so no new row may start from what has been read."""


def reader_for(model: Any, slots: int, invariant: bool) -> Reader[Any]:
    if can_pack(model):
        return _SlotReader(model, slots, invariant)
    return (_Seq2SeqReader if model.config.is_encoder_decoder else _PaddedReader)(model, slots)


@dataclass
class _Slot(Generic[R]):
    row: R | None = None
    length: int = 0
    """How many tokens have been read into it."""
    ids: list[int] = field(default_factory=list)
    """They start with those, or are empty if other weights read them."""


class _SlotReader(Generic[R]):
    """Continuous batching: a row takes any free slot, and starts from the longest prefix that
    some slot holds, be it a sibling's prompt or its own earlier turns. The rest of its prompt is
    read in the pass that the running rows make anyway.

    The running rows fill the first slots, and a pass computes only those. If it is `invariant`,
    each row has a fixed slot, a pass computes all, and prompts have passes of their own, so that
    no rounding depends on which rows happen to run together.
    """

    def __init__(self, model: Any, slots: int, invariant: bool) -> None:
        self._model, self._device, self._is_invariant = model, model.device, invariant
        self._cache, self._slots = Cache(slots, self._device), [_Slot[R]() for _ in range(slots)]
        self._joining: list[Prefill] = []
        """What the next step has to read first."""
        self.rows: list[R] = []

    def admit(self, waiting: Collection[R]) -> list[R]:
        taken = [*islice(waiting, len(self._slots) - len(self.rows))]
        plans, tokens = list[Prefill](), 0
        for place, row in enumerate(taken, len(self.rows)):
            place = row.slot if self._is_invariant else place
            is_alone = self._is_invariant and self._slots[place].length > 0
            plan = self._plan(row, place, [place] if is_alone else range(len(self._slots)))
            if plans and (is_alone or tokens + plan.end - plan.shared > _PREFILL_TOKENS):
                self._prefill(plans)
                plans, tokens = [], 0
            self._slots[place] = _Slot(row, plan.end, row.ids)
            plans.append(plan)
            tokens += plan.end - plan.shared
        if self.rows and tokens and not self._is_invariant:
            self._joining = plans
        elif plans:
            self._prefill(plans)
        self._list_rows()
        return taken

    def step(self, tokens_B: Tensor) -> Next:
        slots = self._slots if self._is_invariant else self._slots[: len(self.rows)]
        is_live = [slot.row is not None for slot in slots]
        attend = self._cache.decoding([slot.length for slot in slots], is_live, self._is_invariant)
        positions_B = indices_on([slot.length if slot.row else 0 for slot in slots], self._device)
        for slot in slots:
            slot.length += slot.row is not None
        if self._joining:
            return self._step_with_prefill(attend, tokens_B, positions_B)
        if all(is_live):
            return _last(self._model(**inputs_for(attend, tokens_B[:, None], positions_B[:, None])))
        live_B = indices_on([place for place, live in enumerate(is_live) if live], self._device)
        ids_B = torch.zeros_like(positions_B).index_copy_(0, live_B, tokens_B)
        output = self._model(**inputs_for(attend, ids_B[:, None], positions_B[:, None]))
        return _chosen(_last(output), live_B)

    def release(self, ended: Collection[R]) -> None:
        slots, count = self._slots, len(self.rows) - len(ended)
        for slot in slots:
            if slot.row and slot.row in ended:
                slot.length, slot.row = len(slot.row.ids) - 1, None
        gaps = [place for place in range(count) if not slots[place].row]
        if gaps and not self._is_invariant:
            last = [place for place in range(count, len(slots)) if slots[place].row]
            self._cache.swap(gaps, last, max(slots[place].length for place in gaps + last))
            for gap, place in zip(gaps, last, strict=True):
                slots[gap], slots[place] = slots[place], slots[gap]
        self._list_rows()

    def forget(self) -> None:
        for slot in self._slots:
            slot.ids = []

    def _list_rows(self) -> None:
        self.rows = [slot.row for slot in self._slots if slot.row]

    def _plan(self, row: R, place: int, donors: Sequence[int]) -> Prefill:
        """The last token is left to the first step."""
        ids, best = row.ids, Prefill(place, place, 0, len(row.ids) - 1)
        for donor in donors:
            held, most = self._slots[donor].ids, min(self._slots[donor].length, best.end)
            if most > best.shared and held[: best.shared + 1] == ids[: best.shared + 1]:
                shared = bisect_left(range(1, most + 1), True, key=lambda n: held[:n] != ids[:n])
                best = Prefill(place, donor, shared, best.end)
            if best.shared == best.end:
                break
        return best

    def _prefill(self, plans: Sequence[Prefill]) -> None:
        ids_1T, positions_1T = self._unread(plans)
        if not ids_1T.numel():
            self._cache.copy(plans)
            return
        attend = self._cache.prefilling(plans)
        self._model(**inputs_for(attend, ids_1T, positions_1T), logits_to_keep=1)

    def _step_with_prefill(self, decoding: Attend, tokens_B: Tensor, positions_B: Tensor) -> Next:
        plans, self._joining = self._joining, []
        ids_1T, positions_1T = self._unread(plans)
        attend = joined(self._cache.prefilling(plans), ids_1T.shape[1], decoding)
        inputs = inputs_for(
            attend,
            torch.cat([ids_1T, tokens_B[None]], 1),
            torch.cat([positions_1T, positions_B[None]], 1),
        )
        output = self._model(**inputs, logits_to_keep=len(tokens_B))
        value_1B = getattr(output, "value", None)
        return output.logits[0], None if value_1B is None else value_1B[0]

    def _unread(self, plans: Sequence[Prefill]) -> Tensor:
        """Their tokens and those tokens' positions, each as one sequence."""
        ids = [x for slot, _, shared, end in plans for x in self._slots[slot].ids[shared:end]]
        positions = [place for plan in plans for place in range(plan.shared, plan.end)]
        return indices_on([[ids], [positions]], self._device)


class _PaddedReader(Generic[R]):
    """On transformers' own cache, which takes no row while others run. The first step reads
    equal prompts once."""

    def __init__(self, model: Any, size: int) -> None:
        self._model, self._device, self._size = model, model.device, size
        self._cache: Any = None
        self.rows: list[R] = []

    def admit(self, waiting: Collection[R]) -> list[R]:
        if self.rows or not waiting:
            return []
        self.rows, self._cache = self._batch_of(waiting), None
        prompts = [tuple(row.ids) for row in self.rows]
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        self._copies = [places[prompt] for prompt in prompts]
        self._start([*places])
        return self.rows

    def step(self, tokens_B: Tensor) -> Next:
        if not (is_first := self._cache is None):
            self._append(tokens_B)
        output = self._model(**self._inputs(), cache=self._cache, use_cache=True)
        self._cache = output.cache
        if not is_first:
            return _last(output)
        self._select(copies_B := indices_on(self._copies, self._device))
        return _chosen(_last(output), copies_B)

    def release(self, ended: Collection[R]) -> None:
        places = [place for place, row in enumerate(self.rows) if row not in ended]
        self.rows = [self.rows[place] for place in places]
        if places:
            self._select(indices_on(places, self._device))

    def forget(self) -> None:
        pass

    def _batch_of(self, waiting: Collection[R]) -> list[R]:
        return [*islice(waiting, self._size)]

    def _start(self, prompts: list[Ids]) -> None:
        self._ids_BT, self._mask_BT = _padded(prompts, self._device, on_left=True)

    def _select(self, rows_B: Tensor) -> None:
        self._cache.reorder_cache(rows_B)
        self._mask_BT = self._mask_BT[rows_B]

    def _append(self, tokens_B: Tensor) -> None:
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


class _Seq2SeqReader(_PaddedReader[R]):
    """The encoder reads a prompt up to its last end token, once, and the decoder continues the
    rest. The mask is the encoder's, since the decoder's rows have one length."""

    def _batch_of(self, waiting: Collection[R]) -> list[R]:
        ends = self._model.generation_config.eos_token_id

        def begun(row: R) -> int:
            return next((i for i, token in enumerate(reversed(row.ids)) if token in ends), 0)

        self._begun = begun(next(iter(waiting)))
        return [*islice((row for row in waiting if begun(row) == self._begun), self._size)]

    def _start(self, prompts: list[Ids]) -> None:
        model, cuts = self._model, [(p, len(p) - self._begun) for p in prompts]
        super()._start([(start_token(model), *p[cut:]) for p, cut in cuts])
        ids_BT, self._mask_BT = _padded([p[:cut] for p, cut in cuts], self._device, on_left=False)
        self._encoded = model.get_encoder()(input_ids=ids_BT, attention_mask=self._mask_BT)[0]

    def _select(self, rows_B: Tensor) -> None:
        super()._select(rows_B)
        self._encoded = self._encoded[rows_B]

    def _append(self, tokens_B: Tensor) -> None:
        self._ids_BT = tokens_B[:, None]

    def _inputs(self) -> dict[str, Any]:
        return {
            "encoder_outputs": (self._encoded,),
            "attention_mask": self._mask_BT,
            "decoder_input_ids": self._ids_BT,
        }


def start_token(model: Any) -> int:
    own = model.generation_config.decoder_start_token_id
    return int(model.config.decoder_start_token_id if own is None else own)


def _last(output: Any) -> Next:
    value_BT = getattr(output, "value", None)
    return output.logits[:, -1], None if value_BT is None else value_BT[:, -1]


def _chosen(found: Next, rows_B: Tensor) -> Next:
    logits_BV, values_B = found
    return logits_BV[rows_B], None if values_B is None else values_B[rows_B]


def _padded(rows: Sequence[Ids], device: torch.device, on_left: bool) -> tuple[Tensor, Tensor]:
    width = max(map(len, rows))

    def pad(row: Sequence[int]) -> list[int]:
        padding = [0] * (width - len(row))
        return [*padding, *row] if on_left else [*row, *padding]

    ids, mask = [pad(row) for row in rows], [pad([1] * len(row)) for row in rows]
    return indices_on(ids, device), indices_on(mask, device)
