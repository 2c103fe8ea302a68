"""The one interface through which every method gets text from a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from refine_core.data.records import Message
from refine_core.grading.trace import whole_text

Prompt = Sequence[Message]
TokenLogprobs = list[tuple[str, float]]
"""Each token's text, with the model's own log-probability of it, whatever the temperature."""


@dataclass(frozen=True)
class Sampling:
    """How to sample. A None leaves the choice to the model's own generation config."""

    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    seed: int = 0
    thinking: bool | None = None
    skip_refused: bool = False
    """Whether a prompt that cannot be answered, say for its length, gets a `refusal` or raises."""
    min_tokens: int = 0
    """Before the end token. Only a model on this machine heeds it."""


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str | None = None
    """What the model thought before `text`, if it opened with a think block."""
    tokens: int | None = None
    truncated: bool = False
    refusal: str | None = None
    tool_calls: list[Message] | None = None
    """As a server parsed them, with their arguments still as text."""
    logprobs: TokenLogprobs | None = None
    """If they were asked for. A server may give none."""

    @property
    def whole(self) -> str:
        return whole_text(self.text, self.reasoning)


class Generator(Protocol):
    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        title: str | None = None,
        logprobs: bool = False,
    ) -> list[Completion]:
        """Return one completion for each prompt, in order. A `title` shows progress.

        A prompt that ends in the assistant's turn is continued, and `text` is all that is added.
        """
        ...


def is_begun(prompt: Prompt) -> bool:
    return bool(prompt[-1]["role"] == "assistant")


def split_reasoning(text: str) -> tuple[str, str | None]:
    """Return the reply and the reasoning. A six-block trace stays whole.

    The opening tag may be absent, as it is when the chat template wrote it. A think block that
    never closes stays in the reply, where the grader knows it for unfinished.
    """
    before, closed, reply = text.partition("</think>")
    reasoning = before.lstrip().removeprefix("<think>")
    if not closed or "<think>" in reasoning or "</plan>" in reasoning or not reasoning.strip():
        return text, None
    return reply.strip(), reasoning.strip()
