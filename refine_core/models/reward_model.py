"""A reward model: a sequence classifier with one output."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from refine_core.data.records import Message
from refine_core.models.loading import ModelSpec, context_length, device, loading, whole_model
from refine_core.models.logprobs import like_lengths
from refine_core.storage.hub import WEIGHTS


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
        self._limit = min(context_length(model.config), self._tokenizer.model_max_length)
        # A causal model scores the last token that is not this one. Without one it takes no batch.
        self._pad = getattr(model.config.get_text_config(), "pad_token_id", None)

    @torch.no_grad()
    def score(
        self, prompts: Sequence[Sequence[Message]], replies: Sequence[str]
    ) -> list[float | None]:
        """A conversation that is too long has no score, since a cut one would lose its end."""
        every = [self._encode(*pair) for pair in zip(prompts, replies, strict=True)]
        places = [i for i, row in enumerate(every) if len(row["input_ids"]) <= self._limit]
        batches = like_lengths([every[place]["input_ids"] for place in places])
        scores: list[float | None] = [None] * len(every)
        for batch in batches if self._pad is not None else ([i] for i in range(len(places))):
            rows = [every[places[i]] for i in batch]
            inputs = {name: self._padded(name, [row[name] for row in rows]) for name in rows[0]}
            for i, score in zip(batch, self._model(**inputs).logits[:, 0].tolist(), strict=True):
                scores[places[i]] = score
        return scores

    def _encode(self, prompt: Sequence[Message], reply: str) -> dict[str, list[int]]:
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            turns = [*prompt, {"role": "assistant", "content": reply}]
            text = tokenizer.apply_chat_template(turns, tokenize=False)
            return dict(tokenizer(text, add_special_tokens=False, verbose=False))
        request = "\n\n".join(turn["content"] for turn in prompt)
        return dict(tokenizer(request, reply, verbose=False))

    def _padded(self, name: str, rows: Sequence[list[int]]) -> torch.Tensor:
        width, fill = max(map(len, rows)), self._pad if name == "input_ids" else 0
        return torch.tensor([row + [fill] * (width - len(row)) for row in rows], device=device())
