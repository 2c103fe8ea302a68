"""What follows a prompt in one training sequence, as text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from refine_core.data.records import Answer, Preference
from refine_core.methods.hindsight.phrases import phrases_for
from refine_core.methods.hindsight.settings import Feedback, Form, Hindsight, Phrases

VERDICTS = ("A", "B")
_QUESTIONS = {True: "Which answer is better, A or B?", False: "Which answer is worse, A or B?"}


class Link(NamedTuple):
    lead: str
    """What stands before the text, and never carries loss."""
    text: str
    learnt: bool = True


Chain = Sequence[Link]


@dataclass(frozen=True)
class Comparison:
    """What an epoch visits once: two or more ranks, best first, each with its tied answers."""

    source: Preference
    ranks: Sequence[Sequence[Answer]]


def comparisons_of(record: Preference, as_chains: bool) -> list[Comparison]:
    if not as_chains:
        return [Comparison(record, [[better], [worse]]) for better, worse in record.pairs]
    ordered = sorted(record.answers, key=lambda answer: answer.rank)
    return [Comparison(record, [[*tied] for _, tied in groupby(ordered, lambda a: a.rank)])]


def lead(marker: str, sources: str = "") -> str:
    """Each part ends its line, so that an answer's first token is the same after any marker."""
    return "".join(f"{part}\n" for part in (sources, marker) if part)


def link(marker: str, answer: Answer, learnt: bool = True) -> Link:
    return Link(lead(marker, answer.sources), answer.text, learnt)


def chain(
    answers: Sequence[Answer], form: Form, phrases: Phrases, last_only: bool, written: bool = False
) -> list[Link]:
    """`answers` go from best to worst. With `written`, an answer's feedback is its marker."""
    ordered = [*answers] if form[0] == "p" else [*reversed(answers)]
    ordered = ordered if len(form) == 2 else ordered[:1]
    first, later = phrases.good, phrases.worse or phrases.bad
    if form[0] == "n":
        first, later = phrases.bad, phrases.better or phrases.good
    return [
        link(
            (written and answer.feedback) or (later if place else first),
            answer,
            not last_only or place == len(ordered) - 1,
        )
        for place, answer in enumerate(ordered)
    ]


def question(better: Answer, worse: Answer, swapped: bool, for_better: bool = True) -> list[Link]:
    """Both answers are shown, and only the verdict is learnt."""
    order = zip(VERDICTS, (worse, better) if swapped else (better, worse), strict=True)
    shown = [link(f"Answer {name}:", answer, learnt=False) for name, answer in order]
    return [*shown, Link(lead(_QUESTIONS[for_better]), VERDICTS[swapped == for_better])]


def variants(
    answers: Sequence[Answer], task: str | None, feedback: Feedback, how: Hindsight
) -> list[list[list[Link]]]:
    """Every form with each set of phrases, the markers' first."""
    last_only, every = how.loss_on == "last", phrases_for(feedback, task)
    if len(answers) > 2:  # Those in the middle are better or worse, but neither good nor bad.
        usual = {"better": feedback.better, "worse": feedback.worse}
        every = [
            own.model_copy(update={key: getattr(own, key) or usual[key] for key in usual})
            for own in every
        ]
    sets = [(phrases, False) for phrases in every]
    if feedback.written and any(answer.feedback for answer in answers):
        sets.append((feedback, True))
    return [
        [chain(answers, form, phrases, last_only, written) for form in how.forms]
        for phrases, written in sets
    ]


def draw(
    comparison: Comparison, feedback: Feedback, how: Hindsight, rng: random.Random
) -> list[Link]:
    """One of the chains or questions that a comparison can give."""
    answers = pick(comparison, how.max_answers, rng)
    if rng.random() < how.questions:
        better, worse = (answers[i] for i in sorted(rng.sample(range(len(answers)), 2)))
        return question(better, worse, rng.random() < 0.5, rng.random() < 0.5)
    simple, *others = variants(answers, comparison.source.task, feedback, how)
    return rng.choice(rng.choice(others) if others and rng.random() < feedback.share else simple)


def pick(comparison: Comparison, most: int, rng: random.Random) -> list[Answer]:
    """One answer of each rank, so that tied ones are never compared. Both ends always count."""
    best, *middle, worst = comparison.ranks
    kept = sorted(rng.sample(range(len(middle)), min(len(middle), most - 2)))
    return [rng.choice(tied) for tied in (best, *(middle[i] for i in kept), worst)]
