"""Generators for a model on this machine: what they share, and the one on transformers."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, Self

from refine_core.generation.chat import Chat
from refine_core.generation.decoding import (
    Autocast,
    Decoder,
    Decoding,
    Row,
    Sampled,
    Sampler,
    decode,
    room,
    row_rng,
)
from refine_core.generation.generator import (
    Completion,
    Prompt,
    Sampling,
    TokenLogprobs,
    is_begun,
    split_reasoning,
)
from refine_core.generation.loading import load_chat
from refine_core.models.fast.packing import can_pack
from refine_core.models.loading import ModelSpec, context_length, load_model
from refine_core.storage.journal import UNKEPT, Journal
from refine_core.telemetry import meter

Advance = Callable[[float], None]

_ROWS_FOR_A_SLOT = 4
"""At most, in what is stored together. More would keep the slots fuller, and a kill would lose
more. To store each row as it ends would give a resumed run other batches, and other rounding."""


class TokenGenerator(ABC):
    """Renders the prompts, and keeps the results. A subclass turns tokens into more tokens."""

    def __init__(self, chat: Chat, config: Any, generation_config: Any, journal: Journal) -> None:
        self.chat, self.journal = chat, journal
        self._config, self._generation_config = config, generation_config
        self.context = self.max_length = context_length(config)
        """Tokens of a prompt with its completion that the model, and this engine, can read."""
        self._text_of = cache(lambda token: chat.decode([token]))

    @property
    @abstractmethod
    def model(self) -> Any:
        """The transformers model, to score text with."""

    @abstractmethod
    def _batch_size(self, rows: int) -> int: ...

    @abstractmethod
    def _decode(
        self, prompts: list[list[int]], how: Decoding, rngs: list[random.Random], advance: Advance
    ) -> list[Sampled]: ...

    def slotted_sampler(self, how: Decoding, autocast: Autocast, rows: int) -> Sampler | None:
        """One in which so many rows keep to their `slot`, if the engine has that. They can then
        come and go as they like, and still give results that repeat."""
        return None

    def row(self, prompt: Sequence[int], sampling: Sampling, number: int, slot: int) -> Row:
        """What a sampler needs to draw as `sample` would for the row of that number."""
        most = min(sampling.max_tokens, room(self._config, len(prompt)))
        return Row([*prompt], row_rng(sampling.seed, number), most, sampling.min_tokens, slot)

    def close(self) -> None:  # noqa: B027
        """Free what garbage collection would not."""

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        title: str | None = None,
        logprobs: bool = False,
    ) -> list[Completion]:
        texts = [self.chat.render(prompt, sampling.thinking) for prompt in prompts]
        ids, limit = [self.chat.encode(text) for text in texts], context_length(self._config)
        asked = [i for i, row in enumerate(ids) if len(row) < limit or not sampling.skip_refused]
        samples = self.sample([ids[i] for i in asked], sampling, title, (), logprobs, raw=logprobs)
        too_long = Completion("", refusal=f"The model reads at most {limit} tokens.")
        completions = [too_long] * len(prompts)
        for i, sample in zip(asked, samples, strict=True):
            if is_begun(prompts[i]):
                rest = self.chat.format.read_rest(self.chat.decode(sample.content))
                completions[i] = Completion(rest, None, len(sample.ids), not sample.ended)
            else:
                completions[i] = self.completion(texts[i], sample)
        return completions

    def completion(self, rendered: str, sample: Sampled) -> Completion:
        """What was sampled after the text `rendered`."""
        text, reasoning = split_reasoning(self.chat.reply(rendered, sample.content))
        logprobs = self.spelled(sample.ids, sample.logprobs) if sample.logprobs else None
        return Completion(text, reasoning, len(sample.ids), not sample.ended, logprobs=logprobs)

    def spelled(self, ids: Sequence[int], logprobs: Sequence[float]) -> TokenLogprobs:
        return [*zip(map(self._text_of, ids), logprobs, strict=True)]

    def sample(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        title: str | None = None,
        numbers: Sequence[int] = (),
        logprobs: bool = True,
        limits: Sequence[int] = (),
        raw: bool = False,
    ) -> list[Sampled]:
        """Sample in batches of like length, so that little is padding.

        A row's random numbers follow from the seed and its number, by default its place. So a
        sample does not depend on the batch or the rank that it falls to, but for rounding.
        `limits` gives each row a `max_tokens` of its own. Such a turn of an episode is not kept
        in the journal, where the episode belongs as a whole. `raw` asks for the model's own
        log-probabilities, and not those of the distribution that was drawn from.
        """
        order = sorted(range(len(prompts)), key=lambda i: (-len(prompts[i]), prompts[i]))
        how = replace(self.decoding(sampling), raw_logprobs=raw)
        size = self._batch_size(len(prompts))
        numbers = numbers or range(len(prompts))
        meter.add("tokens_total", 0, "sampled")  # A rate misses the value that a series starts at.

        def compute(batch: list[int], advance: Advance) -> list[dict[str, Any]]:
            rngs = [row_rng(sampling.seed, numbers[i]) for i in batch]
            own = replace(how, limits=[limits[i] for i in batch]) if limits else how
            done = self._decode([prompts[i] for i in batch], own, rngs, advance)
            return [vars(sample) | ({} if logprobs else {"logprobs": []}) for sample in done]

        journal = UNKEPT if limits else self.journal
        kept = "raw" if raw else logprobs
        results = journal.open([prompts, list(numbers), asdict(sampling), kept], title)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return [Sampled(**values) for values in results.work(batches, compute, title)]

    def decoding(self, sampling: Sampling) -> Decoding:
        """A given temperature replaces all of the model's own sampling settings."""
        most, least = sampling.max_tokens, sampling.min_tokens
        if sampling.temperature is not None:
            return Decoding(most, sampling.temperature, sampling.top_p or 1.0, min_tokens=least)
        own = self._generation_config
        temperature = (own.temperature or 1.0) if own.do_sample else 0.0
        top_p = sampling.top_p or own.top_p or 1.0
        return Decoding(most, temperature, top_p, own.top_k or 0, least)


class LocalGenerator(TokenGenerator):
    """`batch_size` rows run at once. `check_stop` is called between tokens, and may raise."""

    def __init__(
        self,
        model: Any,
        chat: Chat,
        batch_size: int,
        journal: Journal = UNKEPT,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(chat, model.config, model.generation_config, journal)
        self._model, self._size, self._check_stop = model, batch_size, check_stop

    @classmethod
    def load(cls, spec: ModelSpec, batch_size: int, journal: Journal = UNKEPT) -> Self:
        chat = load_chat(spec)
        return cls(load_model(spec, chat), chat, batch_size, journal)

    @property
    def model(self) -> Any:
        return self._model

    def sampler(self, how: Decoding, autocast: Autocast) -> Sampler:
        return self._decoder(how, autocast, self._size, invariant=False)

    def slotted_sampler(self, how: Decoding, autocast: Autocast, rows: int) -> Sampler | None:
        if rows > self._size or not can_pack(self._model):
            return None
        # A GPU's kernels give no run twice in any case, so there invariance would only cost time.
        return self._decoder(how, autocast, rows, invariant=self._model.device.type == "cpu")

    def _decoder(self, how: Decoding, autocast: Autocast, slots: int, invariant: bool) -> Decoder:
        def on_tokens(count: int) -> None:
            self._check_stop()
            meter.add("tokens_total", count, "sampled")
            meter.made_progress()

        meter.add("tokens_total", 0, "sampled")
        return Decoder(self._model, how, slots, autocast, invariant, on_tokens)

    def _batch_size(self, rows: int) -> int:
        if not self.journal.store:
            return rows or 1
        for_a_slot = math.ceil(rows / (self._size * self.journal.ranks.count))
        return self._size * max(1, min(for_a_slot // 2, _ROWS_FOR_A_SLOT))

    def _decode(
        self, prompts: list[list[int]], how: Decoding, rngs: list[random.Random], advance: Advance
    ) -> list[Sampled]:
        def on_token(amount: float) -> None:
            self._check_stop()
            advance(amount)

        done = decode(self._model, prompts, how, rngs, on_token, self._size)
        meter.add("tokens_total", sum(len(sample.ids) for sample in done), "sampled")
        return done
