"""A task at work on text. What a user's task raises becomes an error that names its line."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from refine_core.data.columns.fields import Fields
from refine_core.data.layouts.steps import read_steps
from refine_core.data.overlap import words_of
from refine_core.data.records import Steps
from refine_core.errors import InputError, RefineError, excerpt, suggest
from refine_core.methods.refiner.tasks.base import Mistake, Task
from refine_core.methods.refiner.tasks.feedback import MALFORMED, Feedback, Wording
from refine_core.methods.refiner.tasks.logic import Logic
from refine_core.methods.refiner.tasks.math import Math
from refine_core.methods.refiner.tasks.norms import Norms
from refine_core.telemetry import life
from refine_core.user_code.functions import load_named, located

T = TypeVar("T")
BUILT_IN: dict[str, type[Task[Any]]] = {"math": Math, "logic": Logic, "norms": Norms}


class Verifier:
    """Methods that take a `Steps` read its gold. Those that take a question cannot."""

    def __init__(self, name: str) -> None:
        self._name = name
        if name not in BUILT_IN and ":" not in name:
            raise InputError(
                f"task: there is no task {name!r}. {suggest(name, BUILT_IN)} "
                "For your own, write file.py:Name."
            )
        kind = BUILT_IN.get(name) or load_named(name, "task")
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise InputError(f"The task {name} must be a subclass of refine_core.Task.")
        with self._guard("as it starts"):
            self._task: Task[Any] = kind()
            self.wording, self.instruction = Wording(kind.templates), kind.instruction

    def read(self, fields: Fields, number: int) -> Steps:
        record = read_steps(fields, number, isinstance(self._task, Math))
        if self.written(record.question, record.steps) is None:
            raise fields.error(
                "steps",
                f"the task {self._name} cannot read {excerpt(record.steps)}. "
                "Write them in its notation, or set the job's `task`.",
            )
        if self.oracle(record, record.steps).mistakes:
            raise fields.error(
                "steps", f"the oracle of {self._name} faults them against themselves."
            )
        if (gold := record.gold or self.answer(record.question, record.steps)) is None:
            raise fields.missing("gold")
        return replace(record, gold=gold)

    def show(self, question: str) -> str:
        with self._guard(question):
            return self._task.show(question)

    def identity(self, problem: Steps) -> str:
        """The same for problems that the models would hardly tell apart."""
        return " ".join(words_of(self.show(problem.question)))

    def written(self, question: str, text: str) -> str | None:
        """The steps in the task's own spelling, if they parse."""
        return self._on(question, text, self._task.write, None)

    def tidy(self, question: str, text: str) -> str:
        return self.written(question, text) or " ".join(text.split())

    def answer(self, question: str, text: str) -> str | None:
        found = self._on(question, text, lambda steps: self._task.execute(question, steps), None)
        return None if found is None else str(found)

    def is_right(self, record: Steps, text: str) -> bool | None:
        with self._guard(record.question):
            return self._task.is_right(self.answer(record.question, text), record.gold or "")

    def is_exact(self, record: Steps, text: str) -> bool:
        def compare(steps: Any) -> bool:
            return self._task.is_exact(record.question, steps, self._gold(record))

        return self._on(record.question, text, compare, False)

    def oracle(self, record: Steps, text: str) -> Feedback:
        def mistakes(steps: Any) -> Feedback:
            return self.wording.render(
                self._task.oracle(record.question, steps, self._gold(record))
            )

        return self._on(record.question, text, mistakes, None) or self.wording.render([MALFORMED])

    def is_other_way(self, record: Steps, text: str) -> bool:
        """Whether the oracle faults steps that are right all the same."""
        is_right = self._task.answer_decides and self.is_right(record, text)
        return bool(is_right and self.oracle(record, text).mistakes)

    def variants(self, record: Steps, text: str, rng: random.Random) -> Iterator[str]:
        """The text's perturbations in a random order, in which the kinds of mistake take turns."""

        def written(steps: Any) -> list[str]:
            return [*map(self._task.write, self._task.perturb(record.question, steps))]

        by_kind: dict[str, list[str]] = {}
        for variant in dict.fromkeys(self._on(record.question, text, written, list[str]())):
            if variant != text and not self.is_other_way(record, variant):
                mistakes = self.oracle(record, variant).mistakes
                by_kind.setdefault(mistakes[0].kind if mistakes else "", []).append(variant)
        while left := [own for own in by_kind.values() if own]:
            for own in rng.sample(left, len(left)):
                yield own.pop(rng.randrange(len(own)))

    def flawed(self, record: Steps, rng: random.Random) -> str | None:
        variants = self.variants(record, record.steps, rng)
        return next((text for text in variants if self.oracle(record, text).mistakes), None)

    def random_feedback(
        self, question: str, text: str, rng: random.Random, may_pass: bool
    ) -> Feedback:
        """A kind is drawn evenly, and then a place. With `may_pass`, no hint is a kind too."""

        def conceivable(steps: Any) -> list[Mistake]:
            return list(self._task.conceivable(question, steps))

        by_kind: dict[str, list[Sequence[Mistake]]] = {"": [()]} if may_pass else {}
        found: list[Mistake] = self._on(question, text, conceivable, [])
        for mistake in dict.fromkeys(found or [MALFORMED]):
            by_kind.setdefault(mistake.kind, []).append([mistake])
        return self.wording.render(rng.choice(rng.choice([*by_kind.values()])))

    def noisy(self, record: Steps, text: str, noise: float, rng: random.Random) -> Feedback:
        if rng.random() < noise:
            return self.random_feedback(record.question, text, rng, may_pass=True)
        return self.oracle(record, text)

    def _gold(self, record: Steps) -> Any:
        return self._task.parse(record.question, record.steps)

    def _on(self, question: str, text: str, work: Callable[[Any], T], unparsed: T) -> T:
        with self._guard(f"{text} for {question}"):
            steps = self._task.parse(question, text)
            return unparsed if steps is None else work(steps)

    @contextmanager
    def _guard(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._name in BUILT_IN or isinstance(error, RefineError):
                raise
            raise InputError(
                f"The task {self._name} failed ({excerpt(subject, 200)}): {located(error)}. "
                "Correct it, and run again."
            ) from None
        life.mark()
