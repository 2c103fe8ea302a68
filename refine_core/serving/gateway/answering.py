"""From a client's messages to choices, by the certificate's rule, on either engine."""

import asyncio
import random
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from refine_core.audit.abstaining.certificate import Certificate, Decision
from refine_core.data.records import Message
from refine_core.errors import InputError
from refine_core.generation.decoding import Decoding, Sampled, row_rng
from refine_core.generation.generator import Prompt
from refine_core.generation.local import TokenGenerator
from refine_core.generation.reply_format import QUESTION
from refine_core.serving.gateway.metrics import Metrics
from refine_core.serving.gateway.protocol import MOST_CHOICES, Choice, RequestError

# At least the choices of one request, whatever the batch size.
_OPEN_BATCHES = MOST_CHOICES
_BREAK = uuid.uuid4().hex


class Sampler(Protocol):
    """An engine that takes prompts as they come. Cancelling `sample` frees its place."""

    generator: TokenGenerator
    batch_size: int

    @property
    def is_alive(self) -> bool: ...

    async def sample(self, prompt: list[int], how: Decoding, rng: random.Random) -> Sampled: ...


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    rendered: str
    ids: list[int]
    declined: Decision | None
    """If it is not to be sampled at all."""


class Answerer:
    def __init__(self, certificate: Certificate, sampler: Sampler) -> None:
        self._certificate, self._sampler, self._generator = certificate, sampler, sampler.generator
        self.metrics, self._open = Metrics(certificate), 0
        # Only the seed depends on the prompt.
        self._sampling = certificate.sampling([QUESTION])
        self._how = replace(self._generator.decoding(self._sampling), raw_logprobs=True)
        added = self._generator.chat.tokenizer.added_tokens_decoder.values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        self._special_start = re.compile(f"(?={special or '(?!)'}).", re.DOTALL)
        if self._longest_prompt < 1:
            raise InputError(
                f"--max-model-len leaves no room for a question beside the {self._how.max_tokens} "
                "tokens that the audit allowed an answer. Raise it."
            )

    @property
    def is_alive(self) -> bool:
        return self._sampler.is_alive

    @contextmanager
    def admitted(self, choices: int) -> Iterator[None]:
        if not self.is_alive:
            raise RequestError(503, "The engine has stopped. Restart the server.")
        if self._open + choices > _OPEN_BATCHES * self._sampler.batch_size:
            raise RequestError(429, "The queue is full. Try again shortly.", code="queue_full")
        self._change_open(choices)
        try:
            yield
        finally:
            self._change_open(-choices)

    def prepare(self, messages: Sequence[Message]) -> Question:
        try:
            prompt = self._certificate.prompt(messages)
            rendered, ids = self._encoded(messages)
        except InputError as error:
            raise RequestError(400, str(error), "messages") from None
        if len(ids) > self._longest_prompt:
            cause = f"The prompt has {len(ids)} tokens, and the limit is {self._longest_prompt}."
            raise RequestError(400, f"{cause} Shorten it.", "messages", "context_length_exceeded")
        return Question(prompt, rendered, ids, self._certificate.screen(prompt))

    async def answer(self, question: Question, choices: int) -> list[Choice]:
        with self.metrics.timed():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._choice(question, i)) for i in range(choices)]
        return [task.result() for task in tasks]

    async def _choice(self, question: Question, index: int) -> Choice:
        decision, completion = question.declined, None
        if decision is None:
            rng = row_rng(self._certificate.sampling(question.prompt, index).seed, 0)
            sampled = await self._sampler.sample(question.ids, self._how, rng)
            completion = self._generator.completion(question.rendered, sampled)
            decision = self._certificate.decide(completion)
        self.metrics.count(decision)
        return Choice.of(decision, completion)

    def _encoded(self, messages: Sequence[Message]) -> tuple[str, list[int]]:
        """A special token that a client typed is encoded in two pieces, and so stays text.

        Otherwise a client could end its own turn, and begin the model's reply for it.
        """
        broken = [
            turn | {"content": self._special_start.sub(rf"\g<0>{_BREAK}", turn["content"])}
            for turn in messages
        ]
        chat = self._generator.chat
        text = chat.render(self._certificate.prompt(broken), self._sampling.thinking)
        pieces = text.split(_BREAK)
        return "".join(pieces), [token for piece in pieces for token in chat.encode(piece)]

    @property
    def _longest_prompt(self) -> int:
        """The model's context cut answers short in the audit too. A shorter engine must not."""
        context, length = self._generator.context, self._generator.max_length
        return context - 1 if length >= context else length - self._how.max_tokens

    def _change_open(self, choices: int) -> None:
        self._open += choices
        self.metrics.open_choices.set(self._open)
