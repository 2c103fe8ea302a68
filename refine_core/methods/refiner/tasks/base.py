"""What REFINER has to know about a kind of problem."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

S = TypeVar("S")


@dataclass(frozen=True)
class Mistake:
    """One item of feedback."""

    kind: str
    position: int | None = None
    hint: str = ""
    quote: str = field(default="", compare=False)
    """The faulty part of the steps, to show beside its position."""


class Task(ABC, Generic[S]):
    """Steps are parsed into any type `S` that suits the task. Only `oracle` sees the gold."""

    templates: ClassVar[Mapping[str, str | tuple[str, ...]]]
    """The sentence for each kind of mistake, with `{position}`, `{hint}` and `{quote}` if it has
    them. Give several if it has them only at times."""
    instruction: ClassVar[str] = "Solve the problem in steps, written exactly as in the examples."
    """For a frozen generator and a teacher."""
    answer_decides: ClassVar[bool] = False
    """Whether any steps that reach the gold answer are right. The critic is then never taught to
    fault them."""

    @abstractmethod
    def parse(self, question: str, text: str) -> S | None:
        """None if the text is not in the task's notation."""

    @abstractmethod
    def write(self, steps: S) -> str:
        """The steps as the critic, and the generator's next try, see them."""

    @abstractmethod
    def execute(self, question: str, steps: S) -> str | None:
        """The answer that the steps give, if any."""

    @abstractmethod
    def perturb(self, question: str, steps: S) -> Iterable[S]:
        """Variants with one edit each, always in the same order."""

    @abstractmethod
    def oracle(self, question: str, steps: S, gold: S) -> Iterable[Mistake]:
        """What is wrong with the steps. Nothing, if they are right."""

    def show(self, question: str) -> str:
        """The question as the models see it."""
        return question

    def is_right(self, answer: str | None, gold: str) -> bool | None:
        """None if the task cannot tell."""
        return answer == gold

    def is_exact(self, question: str, steps: S, gold: S) -> bool:
        return not list(self.oracle(question, steps, gold))

    def conceivable(self, question: str, steps: S) -> Iterable[Mistake]:
        """The mistakes that random feedback may name: by default, those that the steps would have
        if one of their variants were the gold."""
        for variant in self.perturb(question, steps):
            yield from self.oracle(question, steps, variant)
