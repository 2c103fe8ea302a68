"""A question as the model reads it in each mode."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from string import ascii_uppercase

from refine_core.data.records import Choices, Problem
from refine_core.generation.chat import Chat
from refine_core.models.labels import Labelled, continued

SEPARATOR = " \\n "
"""UnifiedQA's: a backslash and an n, since T5's tokenizer drops a real newline."""
_SHORTEST_STEM = 16


def unified(question: Choices) -> str:
    listed = zip(ascii_uppercase, question.choices, strict=False)
    choices = " ".join(f"({letter}) {text}" for letter, text in listed)
    return SEPARATOR.join(filter(None, (question.question, choices, question.passage)))


class Prompts:
    def __init__(self, chat: Chat, max_question_tokens: int) -> None:
        self.chat, self._limit = chat, max_question_tokens
        self.letters = [chat.encode(letter) for letter in ascii_uppercase]
        self._fitted = cache(self._fit)
        self._tokens = cache(lambda text: len(chat.encode(text)))

    def text(self, question: Choices) -> str:
        return self._fitted(question.question, question.choices, question.passage)

    def length(self, question: Choices) -> int:
        return self._tokens(self.text(question))

    def count_shortened(self, questions: Sequence[Choices]) -> int:
        return sum(self.text(question) != unified(question) for question in questions)

    def as_problem(self, question: Choices) -> Problem:
        """The introspection input, for PPO."""
        return Problem(question.id, f"{self.text(question)}{SEPARATOR}Knowledge: ", None)

    def introspection(self, question: Choices) -> list[int]:
        return self._encode(self.as_problem(question).question)

    def reasoning(self, question: Choices, statement: str = "") -> list[int]:
        known = f"{SEPARATOR}Knowledge: {statement}" if statement else ""
        return self._encode(f"{self.text(question)}{known}{SEPARATOR}Answer: ")

    def answered(self, question: Choices, statement: str = "") -> Labelled:
        target = [*self.letters[question.gold], self.chat.end_of_turn]
        return continued(self.reasoning(question, statement), target)

    def targets(self, question: Choices, statement: str, also_bare: bool) -> dict[str, Labelled]:
        """What a reasoning step learns from, by the name of its loss."""
        bare = {"no_knowledge": self.answered(question)} if also_bare else {}
        return {"reasoning": self.answered(question, statement), **bare}

    def statement(self, ids: Sequence[int]) -> str:
        """Only special tokens are left out, so a statement that was cut off keeps its last word."""
        return " ".join(self.chat.tokenizer.decode(ids, skip_special_tokens=True).split())

    def _encode(self, text: str) -> list[int]:
        return self.chat.encode(self.chat.render([{"role": "user", "content": text}]))

    def _fit(self, stem: str, choices: tuple[str, ...], passage: str) -> str:
        """The passage loses its end, and then the stem its start, where the question seldom is."""
        question = Choices("", stem, choices, 0, passage=passage)
        if self._fits(question):
            return unified(question)
        words = passage.split()
        question = self._longest(
            len(words), lambda n: replace(question, passage=" ".join(words[:n]))
        )
        if not self._fits(question) and len(words := stem.split()) > _SHORTEST_STEM:
            question = self._longest(
                len(words) - _SHORTEST_STEM,
                lambda n: replace(question, question=" ".join(words[-n - _SHORTEST_STEM :])),
            )
        return unified(question)

    def _longest(self, most: int, of_size: Callable[[int], Choices]) -> Choices:
        too_long = bisect_left(range(most + 1), True, key=lambda n: not self._fits(of_size(n)))
        return of_size(max(0, too_long - 1))

    def _fits(self, question: Choices) -> bool:
        return self._tokens(unified(question)) <= self._limit
