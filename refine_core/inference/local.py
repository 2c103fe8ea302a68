"""A Generator for a transformers model in this process."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from refine_core.inference.chat import Chat
from refine_core.inference.decoding import Decoding, Sampled, context_length, decode
from refine_core.inference.generator import Completion, Prompt, Sampling, split_reasoning
from refine_core.inference.models import ModelSpec, load_chat, load_model
from refine_core.telemetry.progress import Progress


class LocalGenerator:
    def __init__(self, model: Any, chat: Chat, batch_size: int) -> None:
        self.model, self.chat, self._batch_size = model, chat, batch_size

    @classmethod
    def load(cls, spec: ModelSpec, batch_size: int) -> Self:
        chat = load_chat(spec)
        return cls(load_model(spec, chat), chat, batch_size)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, title: str | None = None
    ) -> list[Completion]:
        texts = [self.chat.render(prompt, sampling.thinking) for prompt in prompts]
        ids, limit = [self.chat.encode(text) for text in texts], context_length(self.model)
        asked = [i for i, row in enumerate(ids) if len(row) < limit or not sampling.skip_refused]
        samples = self.sample([ids[i] for i in asked], sampling, title)
        too_long = Completion("", refusal=f"The model reads at most {limit} tokens.")
        completions = [too_long] * len(prompts)
        for i, sample in zip(asked, samples, strict=True):
            completions[i] = Completion(
                *split_reasoning(self.chat.reply(texts[i], sample.content)),
                tokens=len(sample.ids),
                truncated=not sample.ended,
            )
        return completions

    def sample(
        self, prompts: Sequence[list[int]], sampling: Sampling, title: str | None = None
    ) -> list[Sampled]:
        """Sample in batches of like length, so that little is padding."""
        order = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), prompts[i]))
        how, rng = self._decoding(sampling), torch.Generator().manual_seed(sampling.seed)
        results: dict[int, Sampled] = {}
        with Progress(title, len(prompts)) as progress:
            for start in range(0, len(order), self._batch_size):
                batch = order[start : start + self._batch_size]
                done = decode(self.model, [prompts[i] for i in batch], how, rng, progress.advance)
                results.update(zip(batch, done, strict=True))
        return [results[index] for index in range(len(prompts))]

    def _decoding(self, sampling: Sampling) -> Decoding:
        """A given temperature replaces all of the model's own sampling settings."""
        if sampling.temperature is not None:
            return Decoding(sampling.max_tokens, sampling.temperature, sampling.top_p or 1.0)
        own = self.model.generation_config
        temperature = (own.temperature or 1.0) if own.do_sample else 0.0
        top_p = sampling.top_p or own.top_p or 1.0
        return Decoding(sampling.max_tokens, temperature, top_p, own.top_k or 0)
