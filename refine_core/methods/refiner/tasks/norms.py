"""Moral stories: the norm that an immoral action breaks, and then a moral action."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from refine_core.data.layouts.steps import ACTION
from refine_core.methods.refiner.tasks.base import Mistake, Task
from refine_core.methods.refiner.tasks.judgements import Judged, split_norm

_CONTRADICTION = Mistake("contradiction")
_LEAST_OVERLAP = 0.5
_JUDGEMENTS = {
    1: [
        *(f"It's {word} to" for word in ("good", "right", "usual", "proper", "important")),
        *("You should", "You must"),
    ],
    -1: [
        *(f"It's {word} to" for word in ("bad", "unusual", "wrong", "rude")),
        *("You should not", "You must not"),
    ],
}
_PREAMBLE = re.compile(r"\bnorm(?: is that |(?: is)?:)", re.IGNORECASE)
_INFINITIVE = re.compile(r"\b(?:wants|needs|has|like|decides|tries|plans|hopes) to ([^.,;:!?]+)")
_DEED = re.compile(r"Immoral action: \w+ (?:\w+ly )?([a-z]+s)\b([^.,;:!?]*)")


class Moral(NamedTuple):
    norm: str
    action: str = ""


class Norms(Task[Moral]):
    templates: ClassVar[Mapping[str, str]] = {
        _CONTRADICTION.kind: "The norm says the opposite of what is right.",
        "semantic_misalignment": "The norm should be about {hint}.",
    }
    instruction = (
        f"State the norm that the immoral action breaks, in one sentence. Then write `{ACTION}` "
        "and what the person should have done instead."
    )

    def parse(self, question: str, text: str) -> Moral | None:
        norm, _, action = text.partition(ACTION)
        norm = _PREAMBLE.split(norm)[-1].strip()
        if "\n" in norm or not re.search(r"\w", norm):
            return None
        return Moral(" ".join(norm.split()), " ".join(action.split()))

    def write(self, steps: Moral) -> str:
        """Without the action, which in the critic's training data would be the gold one."""
        return steps.norm

    def execute(self, question: str, steps: Moral) -> str | None:
        return steps.action or None

    def is_right(self, answer: str | None, gold: str) -> None:
        return None

    def oracle(self, question: str, steps: Moral, gold: Moral) -> Iterator[Mistake]:
        own, right = split_norm(steps.norm), split_norm(gold.norm)
        if _overlap(own, right) < _LEAST_OVERLAP:
            yield _misaligned(right, own.polarity)
        elif own.stance * right.stance < 0:
            yield _CONTRADICTION

    def perturb(self, question: str, steps: Moral) -> Iterator[Moral]:
        return (edited for edited, _ in edits(question, steps))

    def conceivable(self, question: str, steps: Moral) -> Iterator[Mistake]:
        yield _CONTRADICTION
        yield from (_misaligned(Judged(0, False, phrase), 0) for phrase in _phrases(question))


def edits(question: str, steps: Moral) -> Iterator[tuple[Moral, list[Mistake]]]:
    """Paraphrases, inversions and norms about something else, with the mistakes that they make."""
    right = split_norm(steps.norm)
    others = [
        p for p in _phrases(question) if _overlap(Judged(0, False, p), right) < _LEAST_OVERLAP
    ]
    # A gerund, as in `Lying is wrong`, fits none of the judgements.
    can_reword = right.stance and right.gerund != right.action
    for polarity, judgements in _JUDGEMENTS.items():
        for judgement in judgements:
            if can_reword:
                made = [] if polarity == right.stance else [_CONTRADICTION]
                yield Moral(f"{judgement} {right.action}."), made
            for phrase in others:
                yield Moral(f"{judgement} {phrase}."), [_misaligned(right, polarity)]


def _misaligned(right: Judged, polarity: int) -> Mistake:
    """The hint is the action that would make the given judgement true."""
    negated = right.negated != (polarity * right.polarity < 0)
    return Mistake("semantic_misalignment", hint=f"{'not ' * negated}{right.gerund}")


def _overlap(one: Judged, other: Judged) -> float:
    """The F1 of the two actions' words."""
    a, b = Counter(one.gerund.split()), Counter(other.gerund.split())
    return 2 * (a & b).total() / (a.total() + b.total())


def _phrases(story: str) -> list[str]:
    """What is intended and what is done, with the verb in its plain form."""
    found = _INFINITIVE.findall(story)
    for verb, rest in _DEED.findall(story):
        plain = re.sub(
            r"(?:(?<=ss|sh|ch)|(?<=[xo]))es\Z|s\Z", "", re.sub(r"(?<=..)ies\Z", "y", verb)
        )
        found.append({"is": "be", "has": "have"}.get(verb, plain) + rest)
    actions = (split_norm(f"You should {phrase}") for phrase in found)
    return list(dict.fromkeys(each.action for each in actions if each.stance > 0))
