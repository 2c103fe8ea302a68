"""Whether a prompt is like the audited ones, to which alone a guarantee reaches.

It is a conformal test. A prompt gets five scores of novelty against the audited prompts, and each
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

# Of the audited prompts, this share may be stranger than the limit of a score.
_OUTLIERS = 0.004
# A number, a word of an alphabet, or else one character, since Chinese has no spaces.
_TOKEN = re.compile(r"(\d+)|[a-zß-öø-ʯͰ-ԯḀ-῿]+|\S")


class _Parts(NamedTuple):
    """A prompt as checksums, so that a model's folder does not spell out the audit's questions."""

    words: set[int]
    pairs: set[int]
    setting: set[int]
    """Its system prompt, and its order of turns."""
    length: int

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        said = "\n".join(str(turn["content"]) for turn in prompt if turn["role"] != "system")
        words = _words(said)
        pairs = (f"{a} {b}" for a, b in pairwise(["", *words, ""]))
        system = (_words(str(turn["content"])) for turn in prompt if turn["role"] == "system")
        setting = [f"roles {[turn['role'] for turn in prompt]}", f"system {[*system]}"]
        return cls(_checksums(words), _checksums(pairs), _checksums(setting), len(words))

    @property
    def items(self) -> set[int]:
        return self.words | self.pairs | self.setting

    def novelty(self, is_known: Callable[[int], bool]) -> dict[str, float]:
        sets = {"setting": self.setting, "words": self.words, "pairs": self.pairs}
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
        """Also says of each of these prompts whether it would be familiar, were it a new one."""
        keys = [repr(prompt) for prompt in prompts]
        parts = {
            key: _Parts.of(prompt) for key, prompt in dict(zip(keys, prompts, strict=True)).items()
        }
        counts = Counter(item for each in parts.values() for item in each.items)
        scores = {key: each.novelty(lambda item: counts[item] > 1) for key, each in parts.items()}
        falling = {
            name: sorted((own[name] for own in scores.values()), reverse=True)
            for name in scores[keys[0]]
        }
        place = int(_OUTLIERS * len(parts))
        # Without a prompt that is above the limit, the next score would have been the limit.
        among_others = {name: x[min(place + 1, len(x) - 1)] for name, x in falling.items()}
        fitted = cls(frozenset(counts), {name: x[place] for name, x in falling.items()})
        return fitted, [not _excess(scores[key], among_others) for key in keys]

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
