"""General text as sequences, and a model's perplexity on it."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refine_core.audit.stats import intervals
from refine_core.audit.stats.intervals import Metric
from refine_core.generation.chat import Chat
from refine_core.models.labels import IGNORED, Labelled

Logprobs = Sequence[Sequence[float]]
_MOST_CHARACTERS = 16
"""Of an average token."""


def passage(chat: Chat, text: str, length: int, rng: random.Random | None = None) -> Labelled:
    """A text's first tokens, or with `rng` any stretch of it. No two texts share a sequence.

    It begins as the model's own texts do, with a start token if its tokenizer adds one.
    """
    opening = chat.opening()
    span = _MOST_CHARACTERS * length  # A whole book is not tokenised for one passage.
    begin = rng.randint(0, len(text) - span) if rng and len(text) > span else 0
    ids, room = chat.encode(text[begin : begin + span]), length - len(opening)
    first = rng.randint(0, max(0, len(ids) - room)) if rng else 0
    ids = opening + ids[first : first + room]
    ids += [chat.end_of_turn] * (2 - len(ids))  # Else it would have nothing to predict.
    return ids, [IGNORED, *ids[1:]]


def perplexities(before: Logprobs, after: Logprobs) -> dict[str, Metric]:
    """Over all tokens, with the text as the sampling unit. The ratio is paired."""
    text = np.repeat(np.arange(len(after)), [*map(len, after)])
    old, new = (-np.concatenate([*own]) for own in (before, after))
    losses = {"perplexity": new, "perplexity_before": old, "perplexity_ratio": new - old}
    return {name: _exp(intervals.mean(x, text).metric, len(after)) for name, x in losses.items()}


def _exp(metric: Metric, texts: int) -> Metric:
    value, low, high = (
        None if x is None else math.exp(min(x, 700))
        for x in (metric.value, metric.low, metric.high)
    )
    return replace(metric, value=value, low=low, high=high, n=texts)
