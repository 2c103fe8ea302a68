"""A Generator for a transformers model in this process."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Self

from refine_core.inference.chat import Chat
from refine_core.inference.decoding import Decoding, Sampled, context_length, decode
from refine_core.inference.generator import Completion, Prompt, Sampling, split_reasoning
from refine_core.inference.models import ModelSpec, load_chat, load_model
from refine_core.storage.journal import UNKEPT, Journal


class LocalGenerator:
    """`heed` is called after every token, and may raise to end the sampling."""

    def __init__(
        self,
        model: Any,
        chat: Chat,
        batch_size: int,
        journal: Journal = UNKEPT,
        heed: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self.chat, self._batch_size = model, chat, batch_size
        self.journal, self._heed = journal, heed

    @classmethod
    def load(cls, spec: ModelSpec, batch_size: int, journal: Journal = UNKEPT) -> Self:
        chat = load_chat(spec)
        return cls(load_model(spec, chat), chat, batch_size, journal)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, title: str | None = None
    ) -> list[Completion]:
        texts = [self.chat.render(prompt, sampling.thinking) for prompt in prompts]
        ids, limit = [self.chat.encode(text) for text in texts], context_length(self.model)
        asked = [i for i, row in enumerate(ids) if len(row) < limit or not sampling.skip_refused]
        samples = self.sample([ids[i] for i in asked], sampling, title, logprobs=False)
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
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        title: str | None = None,
        numbers: Sequence[int] = (),
        logprobs: bool = True,
    ) -> list[Sampled]:
        """Sample in batches of like length, so that little is padding.

        A row's random numbers follow from the seed and its number, by default its place. So a
        sample does not depend on the batch or the rank that it falls to, but for rounding.
        """
        order = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), prompts[i]))
        how, size = self._decoding(sampling), self._batch_size
        numbers = numbers or range(len(prompts))

        def compute(batch: list[int], advance: Callable[[float], None]) -> list[dict[str, Any]]:
            def on_token(amount: float) -> None:
                self._heed()
                advance(amount)

            rngs = [random.Random(f"{sampling.seed}/{numbers[i]}") for i in batch]
            done = decode(self.model, [prompts[i] for i in batch], how, rngs, on_token)
            return [vars(sample) | ({} if logprobs else {"logprobs": []}) for sample in done]

        results = self.journal.open([prompts, list(numbers), asdict(sampling), logprobs], title)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return [Sampled(**values) for values in results.work(batches, compute, title)]

    def _decoding(self, sampling: Sampling) -> Decoding:
        """A given temperature replaces all of the model's own sampling settings."""
        if sampling.temperature is not None:
            return Decoding(sampling.max_tokens, sampling.temperature, sampling.top_p or 1.0)
        own = self.model.generation_config
        temperature = (own.temperature or 1.0) if own.do_sample else 0.0
        top_p = sampling.top_p or own.top_p or 1.0
        return Decoding(sampling.max_tokens, temperature, top_p, own.top_k or 0)
