"""Feedback as text, and back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from string import Formatter

from refine_core.errors import InputError, excerpt
from refine_core.methods.refiner.tasks.base import Mistake

NO_HINT = "No hint."
MALFORMED = Mistake("malformed")
SEPARATOR = "|"
_PATTERNS = {"position": r"\s*(?P<position>[0-9]{1,6})"}
# These do not run on into another sentence.
_PATTERNS |= {name: rf"(?P<{name}>.(?:(?<!\. ).)*?)" for name in ("hint", "quote")}


@dataclass(frozen=True)
class Feedback:
    text: str
    mistakes: tuple[Mistake, ...] | None
    """None if the text does not parse."""

    def agrees_with(self, other: "Feedback") -> bool:
        """Whether both name the same mistakes, in any order."""
        own, others = (
            {(m.kind, m.position, m.hint.lower()) for m in said.mistakes or ()}
            for said in (self, other)
        )
        return self.mistakes is not None and own == others


class Wording:
    def __init__(self, templates: Mapping[str, str | tuple[str, ...]]) -> None:
        every = {MALFORMED.kind: "The steps cannot be read."} | dict(templates)
        self._templates = {
            (kind, _fields(template)): template
            for kind, own in every.items()
            for template in ([own] if isinstance(own, str) else own)
        }
        # A template with more fixed text goes first, or `{hint}` would swallow that text.
        ordered = sorted(self._templates.items(), key=lambda item: -len(item[1]))
        self._patterns = [(kind, _pattern(template)) for (kind, _), template in ordered]

    @property
    def forms(self) -> list[str]:
        return list(self._templates.values())

    def render(self, mistakes: Iterable[Mistake]) -> Feedback:
        items = tuple(
            Mistake(m.kind, m.position, _plain(m.hint), _plain(m.quote))
            for m in dict.fromkeys(mistakes)
        )
        text = f" {SEPARATOR} ".join(map(self._sentence, items)) or NO_HINT
        if self.parse(text).mistakes != items:
            raise InputError(
                f"The feedback {excerpt(text)} does not parse back into {items}. Make the task's "
                f"templates differ from each other, and keep `{SEPARATOR}` out of them."
            )
        return Feedback(text, items)

    def parse(self, text: str) -> Feedback:
        """Case, spacing and a last full stop do not count."""
        text = " ".join(text.split())
        if f"{text.removesuffix('.').lower()}." == NO_HINT.lower():
            return Feedback(text, ())
        items = [self._mistake(part.strip()) for part in text.split(SEPARATOR)]
        return Feedback(text, tuple(dict.fromkeys(filter(None, items))) if all(items) else None)

    def _sentence(self, mistake: Mistake) -> str:
        given = {n: x for n in _PATTERNS if (x := getattr(mistake, n)) not in (None, "")}
        if (template := self._templates.get((mistake.kind, frozenset(given)))) is None:
            raise InputError(
                f"The task's templates have no sentence for {mistake.kind!r} with exactly the "
                f"fields {sorted(given)}. Add one."
            )
        return template.format(**given)

    def _mistake(self, sentence: str) -> Mistake | None:
        for kind, pattern in self._patterns:
            if found := pattern.fullmatch(sentence):
                position, hint, quote = (found.groupdict().get(name, "") for name in _PATTERNS)
                return Mistake(kind, int(position) if position else None, hint, quote)
        return None


def _plain(text: str) -> str:
    return " ".join(text.replace(SEPARATOR, "/").split()).replace(". ", "; ")


def _fields(template: str) -> frozenset[str]:
    names = [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    if len({*names} & _PATTERNS.keys()) < len(names):
        raise InputError(
            f"The template {excerpt(template)} may hold only {{position}}, {{hint}} and {{quote}}, "
            "each once."
        )
    return frozenset(names)


def _pattern(template: str) -> re.Pattern[str]:
    parts = Formatter().parse(" ".join(template.split()).removesuffix("."))
    body = "".join(re.escape(text) + _PATTERNS.get(name or "", "") for text, name, _, _ in parts)
    return re.compile(body + (r"\.?" if template.endswith(".") else ""), re.IGNORECASE)
