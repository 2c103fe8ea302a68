"""The batched sampling loop, shared by the local Generator and by rollouts.

Shapes: B = rows still running, T = positions, V = vocabulary.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from refine_core.errors import InputError, RefineError
from refine_core.models.fast.layers import for_sampling
from refine_core.models.fast.stepping import Reader, start_reading
from refine_core.models.loading import context_length

_LIKELY_NUCLEUS = 256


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


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    how: Decoding,
    rngs: Sequence[random.Random],
    on_progress: Callable[[float], None] = lambda _: None,
) -> list[Sampled]:
    """Sample one completion for each prompt, with that prompt's own random numbers.

    Equal prompts are read once, and a row leaves the batch as soon as it ends. `on_progress`
    gets amounts that add up to one for each row.
    """
    limits = [how.limit(row, room(model.config, len(ids))) for row, ids in enumerate(prompts)]
    results = [Sampled() for _ in prompts]
    ends = model.generation_config.eos_token_id

    def step(reader: Reader, running: list[int]) -> list[int]:
        logits_BV, values_B = reader.step()
        if len(results[running[0]].ids) < how.min_tokens:
            logits_BV[:, ends] = -torch.inf
        tokens_B, logprobs_B = _draw(logits_BV.float(), how, [rngs[i].random() for i in running])
        if how.raw_logprobs:
            logprobs_B = logits_BV.float().log_softmax(dim=1).gather(1, tokens_B[:, None])[:, 0]
        for row, value in zip(running, () if values_B is None else values_B.tolist(), strict=False):
            results[row].values.append(value)
        goes_on = []
        for row, token, logprob in zip(
            running, tokens_B.tolist(), logprobs_B.tolist(), strict=True
        ):
            result = results[row]
            result.ids.append(token)
            result.logprobs.append(logprob)
            result.ended = token in ends
            goes_on.append(not result.ended and len(result.ids) < limits[row])
            if not goes_on[-1]:
                on_progress(1 - (len(result.ids) - 1) / how.max_tokens)
        going = _closed_up(goes_on)
        on_progress(len(going) / how.max_tokens)
        if 0 < len(going) < len(running):
            reader.select(going)
        reader.append(tokens_B[going])
        return [running[place] for place in going]

    with for_sampling(model):
        for reader, read in start_reading(model, [*map(tuple, prompts)]):
            own = set(read)
            running = [row for row, prompt in enumerate(prompts) if tuple(prompt) in own]
            while running:
                running = step(reader, running)
    return results


def _closed_up(goes_on: list[bool]) -> list[int]:
    """The places that go on. The last ones fill the gaps, so that the others need not move."""
    count = sum(goes_on)
    last = (place for place in range(count, len(goes_on)) if goes_on[place])
    return [place if goes_on[place] else next(last) for place in range(count)]


def room(config: Any, prompt_length: int) -> int:
    """How many tokens fit after a prompt."""
    if prompt_length >= context_length(config):
        raise InputError(
            f"A prompt has {prompt_length} tokens, but the model reads at most "
            f"{context_length(config)}. Shorten or remove the longest questions."
        )
    return context_length(config) - prompt_length


def _draw(logits_BV: Tensor, how: Decoding, points: list[float]) -> tuple[Tensor, Tensor]:
    best_B, best_token_B = logits_BV.max(dim=1)
    if not best_B.isfinite().all():
        raise RefineError(
            "The model's output is not a number, so its weights have diverged. "
            "Train it with a lower learning_rate."
        )
    if how.temperature == 0:
        return best_token_B, torch.zeros_like(best_B)
    logits_BV, tokens_BV = (logits_BV - best_B[:, None]) / how.temperature, None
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
    point_B1 = torch.tensor(points, dtype=torch.float64, device=total_BV.device)[:, None]
    pick_B1 = torch.searchsorted(total_BV, point_B1 * total_BV[:, -1:], right=True)
    logprobs_B = (probs_BV.gather(1, pick_B1) / total_BV[:, -1:]).log()[:, 0]
    return (pick_B1 if tokens_BV is None else tokens_BV.gather(1, pick_B1))[:, 0], logprobs_B


def _likeliest(probs_BV: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """Sorting the whole vocabulary would take longer than a small model's forward pass."""
    few = probs_BV.topk(min(_LIKELY_NUCLEUS, probs_BV.shape[1]))
    enough = few if few.values.sum(dim=1).min() >= mass else probs_BV.topk(probs_BV.shape[1])
    return enough.values, enough.indices
