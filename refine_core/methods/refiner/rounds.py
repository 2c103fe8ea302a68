"""The loop at inference: try, get feedback, repair. It never holds a gold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from refine_core.methods.refiner.prompts import Request
from refine_core.methods.refiner.tasks.feedback import Feedback
from refine_core.methods.refiner.tasks.verifier import Verifier

Stop = Literal["no hint", "unreadable feedback", "repeated try", "last round"]


class Try(NamedTuple):
    text: str
    truncated: bool = False


class Attempt(NamedTuple):
    place: int
    """The problem's, among those that are repaired."""
    question: str
    steps: str


Writer = Callable[[Sequence[Request]], Sequence[Try]]
Critic = Callable[[Sequence[Attempt]], Sequence[Feedback]]


@dataclass
class Repair:
    tries: list[str]
    feedback: list[Feedback] = field(default_factory=list)
    """On each try in turn. The last try may have none."""
    stop: Stop = "last round"

    def after(self, round_: int) -> str:
        return self.tries[min(round_, len(self.tries) - 1)]


def repair(
    verifier: Verifier,
    questions: Sequence[str],
    first: Sequence[str],
    write: Writer,
    criticise: Critic,
    rounds: int,
    stop_on_repeat: bool = True,
) -> list[Repair]:
    """Each round is one batch for the critic and one for the generator, of the open problems.

    A repeat would only go round again, unless the critic can say something else the next time.
    """
    repairs = [Repair([text]) for text in first]
    left = list(range(len(repairs)))
    for _ in range(rounds):
        attempts = [
            Attempt(i, questions[i], verifier.tidy(questions[i], repairs[i].tries[-1]))
            for i in left
        ]
        asked: dict[int, Request] = {}
        for (place, question, steps), said in zip(attempts, criticise(attempts), strict=True):
            repairs[place].feedback.append(said)
            if said.mistakes:
                asked[place] = Request(question, steps, said.text)
            else:
                repairs[place].stop = "unreadable feedback" if said.mistakes is None else "no hint"
        left = []
        for place, (text, _) in zip(asked, write([*asked.values()]), strict=True):
            own, question = repairs[place], questions[place]
            earlier = {verifier.tidy(question, each) for each in own.tries}
            own.tries.append(text)
            if stop_on_repeat and verifier.tidy(question, text) in earlier:
                own.stop = "repeated try"
            else:
                left.append(place)
        if not left:
            break
    return repairs


def transcript(verifier: Verifier, question: str, own: Repair) -> list[tuple[str, str]]:
    lines = []
    for number, text in enumerate(own.tries):
        lines += try_lines(verifier, question, number, text)
        lines += [("Feedback", said.text) for said in own.feedback[number : number + 1]]
    return [*lines, ("Stop", own.stop)]


def try_lines(verifier: Verifier, question: str, number: int, text: str) -> list[tuple[str, str]]:
    return [(f"Try {number + 1}", text), ("Answer", verifier.answer(question, text) or "(none)")]
