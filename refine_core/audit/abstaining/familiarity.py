"""Whether a prompt is like the audited ones, to which alone a guarantee reaches.

It is a conformal test. A prompt gets six scores of novelty against the audited prompts, and each
audited prompt gets them against all the others. A prompt is unfamiliar if one of its scores is
higher than all but a few of theirs. No model is asked, so the test is the same on any engine.
"""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from refine_core.generation.generator import Prompt

# One audited prompt, and this share of them, may be stranger than the limit of a score.
_OUTLIERS = 0.004
# A system prompt is known or not, so to allow one more new one is to allow any.
_ODD_SETTINGS = 0.1
# A number, a word of an alphabet, or else one character, since Chinese has no spaces.
_TOKEN = re.compile(r"(\d+)|[a-zß-öø-ʯͰ-ԯḀ-῿]+|\S")


class _Parts(NamedTuple):
    """A prompt as checksums, so that a model's folder does not spell out the audit's questions."""

    words: set[int]
    pairs: set[int]
    system: set[int]
    turns: set[int]
    length: int

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        said = "\n".join(str(turn["content"]) for turn in prompt if turn["role"] != "system")
        words = _words(said)
        pairs = (f"{a} {b}" for a, b in pairwise(["", *words, ""]))
        system = (_words(str(turn["content"])) for turn in prompt if turn["role"] == "system")
        roles = [turn["role"] for turn in prompt if turn["role"] != "system"]
        sets = (words, pairs, [f"system {[*system]}"], [f"turns {roles}"])
        return cls._make([*map(_checksums, sets), len(words)])

    @property
    def items(self) -> set[int]:
        return self.words | self.pairs | self.system | self.turns

    def novelty(self, is_known: Callable[[int], bool]) -> dict[str, float]:
        sets = {name: getattr(self, name) for name in ("system", "turns", "words", "pairs")}
        new = {
            name: sum(not is_known(x) for x in own) / (len(own) or 1) for name, own in sets.items()
        }
        return new | {"longer": self.length, "shorter": -self.length}


@dataclass(frozen=True)
class Familiarity:
    known: frozenset[int]
    limits: dict[str, float]

    @classmethod
    def fit(cls, prompts: Sequence[Prompt]) -> tuple[Self, list[bool]]:
        """Also says of each prompt whether it is familiar. Those that are not vouch for none."""
        keys = [repr(prompt) for prompt in prompts]
        parts = {
            key: _Parts.of(prompt) for key, prompt in dict(zip(keys, prompts, strict=True)).items()
        }
        counts = Counter(item for each in parts.values() for item in each.items)
        scores = {key: each.novelty(lambda item: counts[item] > 1) for key, each in parts.items()}
        limits = {}
        for name in scores[keys[0]]:
            falling = sorted((own[name] for own in scores.values()), reverse=True)
            share = _ODD_SETTINGS if name in ("system", "turns") else _OUTLIERS
            limits[name] = falling[min(1 + int(share * len(parts)), len(parts) - 1)]
        familiar = {key: not _excess(own, limits) for key, own in scores.items()}
        known = frozenset[int]().union(*(parts[key].items for key in parts if familiar[key]))
        return cls(known, limits), [familiar[key] for key in keys]

    def excess(self, prompt: Prompt) -> str | None:
        """The first score that is above its limit, or None if the prompt is familiar."""
        return _excess(_Parts.of(prompt).novelty(self.known.__contains__), self.limits)


def _excess(scores: dict[str, float], limits: dict[str, float]) -> str | None:
    return next((name for name, score in scores.items() if score > limits[name]), None)


def _words(text: str) -> list[str]:
    """A number stands for all that have as many digits."""
    found = _TOKEN.finditer(unicodedata.normalize("NFKC", text).casefold())
    return [f"#{len(each[1])}" if each[1] else each[0] for each in found]


def _checksums(texts: Iterable[str]) -> set[int]:
    return {zlib.crc32(text.encode(errors="replace")) for text in texts}
