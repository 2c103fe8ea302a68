"""Synthetic reasoning in natural language (sNLR): what follows from five rules and a fact."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from refine_core.data.layouts.steps import NOTHING, NOTHING_FOLLOWS
from refine_core.methods.refiner.tasks.base import Mistake, Task

Chain = tuple[str, ...]
Claim = tuple[str, frozenset[str]]
"""A subject and its attributes. Any other sentence is all subject."""

_IMPLICIT, _LINK = Mistake("missing_implicit_knowledge"), Mistake("missing_link")
_CLASSES = frozenset({"plant", "animal", "person"})
_SYNONYMS = {
    "bad": "evil mean wicked",
    "beautiful": "pretty",
    "big": "enormous giant huge",
    "blue": "cobalt",
    "boring": "dull",
    "clean": "tidy",
    "cold": "chill cool",
    "fast": "quick",
    "good": "kind nice",
    "green": "viridian",
    "happy": "cheerful elated glad",
    "hot": "warm",
    "old": "ancient antique",
    "purple": "violet",
    "red": "crimson",
    "round": "circular spherical",
    "slow": "sluggish",
    "small": "little tiny",
    "smart": "clever intelligent wise",
    "strong": "muscular powerful",
    "weak": "fragile frail",
}
_PLAIN = {word: plain for plain, words in _SYNONYMS.items() for word in words.split()}
_SUBJECT = r"(?:(?:an?|the) )?\b(\w+) is "
_RULE = re.compile(rf"if {_SUBJECT}(\w+)(?: (and|or) (\w+))?, then {_SUBJECT}(\w+)", re.IGNORECASE)
_CLAIM = re.compile(rf"{_SUBJECT}(\w+(?: and \w+)*)\.?", re.IGNORECASE)


class Rule(NamedTuple):
    subject: str
    needs: frozenset[str]
    connective: str
    gives: str


@dataclass(frozen=True)
class World:
    name: str
    """The fact's subject, as it is written."""
    stated: frozenset[str]
    rules: tuple[Rule, ...]

    def truths(self, gold: Chain = ()) -> dict[str, set[str]]:
        """Each word's attributes after one round of the rules. The gold may add synonyms."""
        own = self.name.lower()
        known = {word: {_PLAIN[word]} for word in self.stated & _PLAIN.keys()}
        for subject, attributes in map(_claim, gold):
            if subject in self.stated:
                known.setdefault(subject, set()).update(attributes)
        has = set(self.stated).union(*known.values(), {r.subject for r in self.rules} & _CLASSES)
        fired = {
            rule.gives
            for rule in self.rules
            if rule.subject in {own, *has}
            and (rule.needs & has if rule.connective == "or" else rule.needs <= has)
        }
        return known | {own: has | fired}

    def invalid(self, place: int, attributes: frozenset[str]) -> Mistake:
        giving = (rule.connective for rule in self.rules if rule.gives in attributes)
        return Mistake("logically_invalid", place, next(giving, ""))

    def missing(self, step: str) -> Mistake:
        subject, attributes = _claim(step)
        is_implicit = attributes and (subject != self.name.lower() or attributes <= _CLASSES)
        return _IMPLICIT if is_implicit else _LINK


class Logic(Task[Chain]):
    templates: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "logically_invalid": (
            "Step #{position} does not follow.",
            "Step #{position} does not follow from the rule with {hint}.",
        ),
        _IMPLICIT.kind: "Some common knowledge is missing.",
        _LINK.kind: "A link is missing.",
    }
    instruction = (
        "Work out what follows from the rules and the last sentence, in numbered steps as in the "
        f"examples. The last step is the conclusion, or `{NOTHING_FOLLOWS}`."
    )

    def parse(self, question: str, text: str) -> Chain | None:
        before, *parts = re.split(r"#\s*[0-9]+\s*:", text)
        steps = tuple(" ".join(part.split()) for part in parts)
        is_chain = steps and all(steps) and not before.strip()
        has_more = "|" in text or any("\n" in part.strip() for part in parts)
        return steps if is_chain and not has_more else None

    def write(self, steps: Chain) -> str:
        return " ".join(f"#{place}: {step}" for place, step in enumerate(steps))

    def execute(self, question: str, steps: Chain) -> str | None:
        subject, attributes = _claim(steps[-1])
        return NOTHING if subject == NOTHING_FOLLOWS else steps[-1] if attributes else None

    def is_right(self, answer: str | None, gold: str) -> bool:
        return answer is not None and _claim(answer) == _claim(gold)

    def is_exact(self, question: str, steps: Chain, gold: Chain) -> bool:
        """The oracle lets further true steps pass, and this does not."""
        own, right = [*map(_claim, steps)], [*map(_claim, gold)]
        return ({*own}, own[-1]) == ({*right}, right[-1])

    def oracle(self, question: str, steps: Chain, gold: Chain) -> list[Mistake]:
        world, claims = _world(question), [*map(_claim, steps)]
        truths, right, found = world.truths(gold), {*map(_claim, gold)}, []
        for place, (subject, attributes) in enumerate(claims):
            false = attributes - truths.get(subject, set())
            if (subject, attributes) not in right and (false or not attributes):
                found.append(world.invalid(place, false))
        absent = {world.missing(step) for step in gold[:-1] if _claim(step) not in claims}
        if not found and claims[-1] != _claim(gold[-1]):  # The answer is read from the last step.
            absent.add(_LINK)
        return [*found, *(each for each in (_IMPLICIT, _LINK) if each in absent)]

    def perturb(self, question: str, steps: Chain) -> Iterator[Chain]:
        return (edited for edited, _ in edits(question, steps))

    def conceivable(self, question: str, steps: Chain) -> Iterator[Mistake]:
        world = _world(question)
        yield from (world.invalid(place, _claim(step)[1]) for place, step in enumerate(steps))
        yield from (_IMPLICIT, _LINK)


def edits(question: str, steps: Chain) -> Iterator[tuple[Chain, list[Mistake]]]:
    """Each change in one place, with the mistakes that it makes."""
    world, claims = _world(question), [*map(_claim, steps)]
    true = world.truths(steps)[world.name.lower()].union(*(own for _, own in claims))
    for gives in (rule.gives for rule in world.rules if rule.gives not in true):
        made = world.invalid(len(steps) - 1, frozenset([gives]))
        yield (*steps[:-1], f"{world.name} is {gives}"), [made]
    for place, step in enumerate(steps):
        if len(steps) > 1 and claims.count(claims[place]) == 1:
            yield (*steps[:place], *steps[place + 1 :]), [world.missing(step)]


def _claim(step: str) -> Claim:
    if found := _CLAIM.fullmatch(step := step.lower()):
        return found[1], frozenset(found[2].split(" and "))
    return step.removesuffix("."), frozenset()


@lru_cache(maxsize=1024)
def _world(question: str) -> World:
    """The fact is the last claim that is no part of a rule."""
    text = " ".join(question.split())
    rules = tuple(
        Rule(subject, frozenset(filter(None, (first, second))), connective, gives)
        for subject, first, connective, second, _, gives in _RULE.findall(text.lower())
    )
    name, stated = [("it", ""), *_CLAIM.findall(_RULE.sub("", text))][-1]
    return World(name, frozenset(stated.lower().split(" and ")), rules)
