"""A reward model: a sequence classifier with one output."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from refine_core.data.records import Message
from refine_core.errors import InputError
from refine_core.models.classifier import Encoded, reads_prompts_once, scores_of
from refine_core.models.loading import ModelSpec, context_length, device, loading, whole_model
from refine_core.models.logprobs import like_lengths
from refine_core.storage.hub import WEIGHTS
from refine_core.storage.journal import UNKEPT, Journal

_PACK_TOKENS = 2048


class RewardModel:
    """It reads a conversation through its chat template, or else as a pair of texts."""

    def __init__(self, spec: ModelSpec) -> None:
        dtype, trusted = torch.bfloat16 if spec.bf16 else torch.float32, spec.trust_remote_code
        with loading(spec, "sequence classifier with one output", WEIGHTS) as location:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                location, trust_remote_code=trusted
            )
            model = whole_model(AutoModelForSequenceClassification, location, dtype, trusted)
            if model.config.num_labels != 1:
                raise ValueError(f"it has {model.config.num_labels} outputs.")
        self._model = model.to(device()).eval()
        self.limit = min(context_length(model.config), self._tokenizer.model_max_length)

    def score(
        self,
        prompts: Sequence[Sequence[Message]],
        replies: Sequence[str],
        title: str | None = None,
        journal: Journal = UNKEPT,
    ) -> list[float | None]:
        """A conversation that is too long has no score, since a cut one would lose its end."""
        every = [_encode(self._tokenizer, *pair) for pair in zip(prompts, replies, strict=True)]
        fits = [len(row["input_ids"]) <= self.limit for row in every]
        rows = [row for row, is_read in zip(every, fits, strict=True) if is_read]
        scores = iter(score_rows(self._model, rows, title, journal))
        return [next(scores) if is_read else None for is_read in fits]


def _encode(tokenizer: Any, prompt: Sequence[Message], reply: str) -> Encoded:
    if not tokenizer.chat_template:
        request = "\n\n".join(turn["content"] for turn in prompt)
        return dict(tokenizer(request, reply, verbose=False))
    text = render(tokenizer, prompt, reply)
    return dict(tokenizer(text, add_special_tokens=False, verbose=False))


def render(tokenizer: Any, prompt: Sequence[Message], reply: str) -> str:
    """What a reward model reads, in its own training as when it pays another model."""
    turns = [*prompt, {"role": "assistant", "content": reply}]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise InputError(
            f"The reward model's chat template cannot render a conversation: {error}. "
            "Change the data's turns, or train it with another chat_template."
        ) from None


@torch.no_grad()
def score_rows(
    model: Any, rows: Sequence[Encoded], title: str | None = None, journal: Journal = UNKEPT
) -> list[float]:
    def compute(batch: list[int], advance: Callable[[float], None]) -> list[float]:
        scores: list[float] = scores_of(model, [rows[i] for i in batch]).tolist()
        advance(len(batch))
        return scores

    ids = [row["input_ids"] for row in rows]
    if reads_prompts_once(model):
        batches = _like_starts(ids)
    elif getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        batches = [[i] for i in range(len(rows))]  # It could not tell where a padded row ends.
    else:
        batches = like_lengths(ids)
    return journal.open([ids], title).work(batches, compute, title)


def _like_starts(rows: Sequence[list[int]]) -> list[list[int]]:
    """The rows' numbers in batches that keep the answers to a prompt together."""
    batches: list[list[int]] = []
    tokens, last = _PACK_TOKENS, list[int]()
    for i in sorted(range(len(rows)), key=rows.__getitem__):
        both = zip(last, rows[i], strict=False)
        tokens += len(rows[i]) - next((t for t, (a, b) in enumerate(both) if a != b), len(last))
        if tokens > _PACK_TOKENS or not batches:
            batches.append([])
            tokens = len(rows[i])
        batches[-1].append(i)
        last = rows[i]
    return batches
