"""The sampling loop with continuous batching, shared by the local Generator and by rollouts.

Shapes: B = rows that run, V = vocabulary.
"""

import math
import random
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from refine_core.errors import InputError, RefineError
from refine_core.models.fast.layers import for_sampling
from refine_core.models.fast.stepping import Reader, reader_for
from refine_core.models.loading import context_length
from refine_core.models.transfer import indices_on, tensor_like

_LIKELY_NUCLEUS = 256
BURST = {"cpu": 1, "cuda": 8}
"""The tokens between two looks at which rows have ended. Each look waits for the device."""

Autocast = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_tokens: int = 0
    limits: Sequence[int] = ()
    """Each row's own `max_tokens`, if they differ."""
    raw_logprobs: bool = False
    """Whether to give the model's own log-probabilities, before temperature, top-p and top-k."""

    def limit(self, row: int, room: int) -> int:
        return min(self.limits[row] if self.limits else self.max_tokens, room)


@dataclass
class Sampled:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Under the distribution that each token was drawn from, unless raw ones were asked for."""
    ended: bool = False
    """Whether the last id is an end token."""
    values: list[float] = field(default_factory=list)
    """What a model with a value head expected before each token."""

    @property
    def content(self) -> list[int]:
        return self.ids[:-1] if self.ended else self.ids


def row_rng(seed: int, row: int) -> random.Random:
    """The random numbers of one completion, on either engine."""
    return random.Random(f"{seed}/{row}")


@dataclass(eq=False)
class Row:
    """One completion, from its submission to its end."""

    ids: list[int]
    """The prompt. A `Decoder` adds what it draws."""
    rng: random.Random
    max_tokens: int
    min_tokens: int = 0
    slot: int = 0
    """Its place in an invariant `Decoder`."""
    priority: int = 0
    """Of the rows that queue, the lowest goes first."""
    result: Sampled = field(default_factory=Sampled)
    version: int = 0
    """Of the weights that drew its first token."""


def enqueue(waiting: list[Row], row: Row) -> None:
    insort(waiting, row, key=lambda each: each.priority)


class Sampler(Protocol):
    """Takes rows at any time, and gives each back as soon as it has ended."""

    is_remote: bool
    """Whether it works elsewhere, and so also while the policy is trained."""

    def submit(self, row: Row) -> None: ...

    def running(self, version: int) -> AbstractContextManager[None]:
        """Within it the weights stay those of `version`. Open rows go on with them."""

    def step(self) -> list[Row]:
        """Work for a moment, and return the rows that have ended."""

    def close(self) -> None:
        """Give up the open rows."""


class Decoder:
    """The Sampler on a transformers model. At most `slots` rows run, and the others queue.

    If it is `invariant`, a row's result is the same to the bit whichever rows run beside it.
    That needs the first row of each slot before the first step, and then one at a time in each.
    """

    is_remote = False

    def __init__(
        self,
        model: Any,
        how: Decoding,
        slots: int,
        autocast: Autocast = nullcontext,
        invariant: bool = False,
        on_tokens: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._model, self._device, self._how = model, model.device, how
        self._autocast, self._on_tokens, self._is_invariant = autocast, on_tokens, invariant
        self._reader: Reader[Row] = reader_for(model, slots, invariant)
        self._waiting: list[Row] = []
        self._ends, self._version = model.generation_config.eos_token_id, 0
        self._ends_1E = indices_on([self._ends], self._device)

    def submit(self, row: Row) -> None:
        enqueue(self._waiting, row)

    @contextmanager
    def running(self, version: int = 0) -> Iterator[None]:
        if version != self._version:
            self._reader.forget()
            self._version = version
        with self._autocast():
            layers = for_sampling(self._model, self._how.max_tokens, self._is_invariant)
        # This changes no type, but keeps autocast's copies of weights from one step to the next.
        kind = self._device.type
        as_now = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        with layers, torch.autocast(kind, *as_now):
            yield

    @torch.no_grad()
    def step(self) -> list[Row]:
        with self._autocast():
            if admitted := {*self._reader.admit(self._waiting)}:
                self._waiting = [row for row in self._waiting if row not in admitted]
            for row in admitted:
                row.version = self._version
            rows = self._reader.rows
            drawn = self._burst(rows)
        kept = [self._extend(row, own) for row, own in zip(rows, drawn, strict=True)]
        if ended := [r for r in rows if r.result.ended or len(r.result.ids) == r.max_tokens]:
            self._reader.release({*ended})
        self._on_tokens(sum(kept))
        return ended

    def close(self) -> None:
        self._waiting.clear()

    def _burst(self, rows: Sequence[Row]) -> list[list[list[float]]]:
        """For each row and token: the best logit, the token, its log-probability and any value."""
        device, how, found = self._device, self._how, []
        left = (row.max_tokens - len(row.result.ids) for row in rows)
        tokens_B = indices_on([row.ids[-1] for row in rows], device)
        for ahead in range(min(BURST[device.type], *left)):
            logits_BV, values_B = self._reader.step(tokens_B)
            logits_BV = logits_BV.float()
            bans = [[-math.inf if len(r.result.ids) + ahead < r.min_tokens else 0] for r in rows]
            if any(ban for [ban] in bans):
                ends_BE = self._ends_1E.expand(len(rows), -1)
                bans_BE = tensor_like(bans, logits_BV).expand_as(ends_BE)
                logits_BV.scatter_add_(1, ends_BE, bans_BE)
            best_B, tokens_B, logprobs_B = _draw(logits_BV, how, [r.rng.random() for r in rows])
            if how.raw_logprobs:
                logprobs_B = logits_BV.log_softmax(dim=1).gather(1, tokens_B[:, None])[:, 0]
            columns = (best_B, tokens_B, logprobs_B, values_B)
            found.append(torch.stack([x.double() for x in columns if x is not None], 1))
        return torch.stack(found, 1).tolist()

    def _extend(self, row: Row, drawn: list[list[float]]) -> int:
        """Return how many tokens it took."""
        result, before = row.result, len(row.ids)
        for best, token, logprob, *value in drawn:
            if not math.isfinite(best):
                raise RefineError(
                    "The model's output is not a number, so its weights have diverged. "
                    "Train it with a lower learning_rate."
                )
            row.ids.append(int(token))
            result.ids.append(int(token))
            result.logprobs.append(logprob)
            result.values += value
            if token in self._ends:
                result.ended = True
                break
        return len(row.ids) - before


def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    how: Decoding,
    rngs: Sequence[random.Random],
    on_progress: Callable[[float], None] = lambda _: None,
    slots: int | None = None,
) -> list[Sampled]:
    """Sample one completion for each prompt, with that prompt's own random numbers.

    `on_progress` gets amounts that add up to one for each row.
    """
    rows = [
        Row([*ids], rng, how.limit(place, room(model.config, len(ids))), how.min_tokens)
        for place, (ids, rng) in enumerate(zip(prompts, rngs, strict=True))
    ]

    def on_tokens(count: int) -> None:
        on_progress(count / how.max_tokens)

    decoder = Decoder(model, how, min(len(rows), slots or len(rows)), on_tokens=on_tokens)
    for row in rows:
        decoder.submit(row)
    left = len(rows)
    with decoder.running():
        while left:
            for row in decoder.step():
                on_progress(1 - len(row.result.ids) / how.max_tokens)
                left -= 1
    return [row.result for row in rows]


def room(config: Any, prompt_length: int) -> int:
    """How many tokens fit after a prompt."""
    if prompt_length >= context_length(config):
        raise InputError(
            f"A prompt has {prompt_length} tokens, but the model reads at most "
            f"{context_length(config)}. Shorten or remove the longest questions."
        )
    return context_length(config) - prompt_length


def _draw(logits_BV: Tensor, how: Decoding, points: list[float]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best logit, its token, and that one's log-probability."""
    if how.temperature == 0:
        best_B, best_token_B = logits_BV.max(dim=1)
        return best_B, best_token_B, torch.zeros_like(best_B)
    best_B = logits_BV.amax(dim=1)
    logits_BV, tokens_BV = (logits_BV - best_B[:, None]).div_(how.temperature), None
    if how.top_k:
        logits_BV, tokens_BV = logits_BV.topk(min(how.top_k, logits_BV.shape[1]))
    probs_BV = logits_BV.softmax(dim=1)
    if how.top_p < 1:
        if tokens_BV is None:
            probs_BV, tokens_BV = _likeliest(probs_BV, how.top_p)
        probs_BV = probs_BV * (probs_BV.cumsum(dim=1) - probs_BV < how.top_p)
    # The inverse of the distribution function needs one random number for each row, where
    # `multinomial` draws one for each token of the vocabulary.
    total_BV = probs_BV.cumsum(dim=1, dtype=torch.float64)
    point_B1 = tensor_like(points, total_BV)[:, None]
    pick_B1 = torch.searchsorted(total_BV, point_B1 * total_BV[:, -1:], right=True)
    pick_B1 = pick_B1.clamp_(max=total_BV.shape[1] - 1)  # For logits that are not a number.
    logprobs_B = (probs_BV.gather(1, pick_B1) / total_BV[:, -1:]).log()[:, 0]
    tokens_B1 = pick_B1 if tokens_BV is None else tokens_BV.gather(1, pick_B1)
    return best_B, tokens_B1[:, 0], logprobs_B


def _likeliest(probs_BV: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """On a CPU, sorting the whole vocabulary would take longer than a small model's pass.
    Elsewhere, to look whether a few tokens will do would be a wait."""
    if BURST[probs_BV.device.type] > 1:
        return probs_BV.sort(dim=1, descending=True)
    few_BK, tokens_BK = probs_BV.topk(min(_LIKELY_NUCLEUS, probs_BV.shape[1]))
    if not (lacking_B := few_BK.sum(dim=1) < mass).any():
        return few_BK, tokens_BK
    # The two order equal tokens differently, so a row's own need decides, and not its neighbours'.
    sorted_BV, tokens_BV = (
        pad(x, (0, probs_BV.shape[1] - x.shape[1])) for x in (few_BK, tokens_BK)
    )
    sorted_BV[lacking_B], tokens_BV[lacking_B] = probs_BV[lacking_B].sort(dim=1, descending=True)
    return sorted_BV, tokens_BV
