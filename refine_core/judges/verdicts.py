"""Reading a judge's replies, and merging its verdicts on both orders of a pair."""

import re
from dataclasses import dataclass

from refine_core.data.math.boxes import last_box
from refine_core.generation.generator import Completion
from refine_core.grading.math.literal import plain
from refine_core.grading.reasoning import after_reasoning

TIE = 3
_QUOTED = re.compile(r'^[ \t]*>.*|"[^"\n]*"|“[^”\n]*”', re.MULTILINE)
_ONLY_VERDICT = re.compile(r"(?:\W|final|verdict)*boxed\{[^{}]*\}\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    """Verdicts from 1 (the first is clearly better) to 5, on one pair in its two orders."""

    as_given: int
    swapped: int

    @property
    def score(self) -> float:
        """On the scale of `as_given`. A bias for a position cancels."""
        return (self.as_given + 6 - self.swapped) / 2

    @property
    def flipped(self) -> bool:
        """Whether one position won both times, so that the order decided."""
        return (self.as_given - TIE) * (self.swapped - TIE) > 0

    @property
    def lead(self) -> int:
        """From 2, if the first answer clearly wins in both orders, to -2. A flip has no winner."""
        lead = 0 if self.flipped else TIE - self.score
        return int(lead) if abs(lead) == 2 else (lead > 0) - (lead < 0)


def pair_verdict(reply: Completion) -> int | None:
    verdict = _final(reply)
    return int(verdict) if re.fullmatch("[1-5]", verdict) else None


def commitment_verdict(reply: Completion) -> list[int] | None:
    marks = re.fullmatch(r"(?:U=)?([01]),(?:F=)?([01]),(?:P=)?([01])", _final(reply))
    return [int(mark) for mark in marks.groups()] if marks else None


def rating_verdict(reply: Completion) -> float | None:
    """From 0 to 1."""
    rating = re.fullmatch(r"(10|[0-9])(?:/10)?", _final(reply))
    return int(rating[1]) / 10 if rating else None


def support_verdict(reply: Completion) -> bool | None:
    return {"1": True, "0": False}.get(_final(reply))


def _final(reply: Completion) -> str:
    """The last box outside reasoning and quotations, or else the whole reply, as in a bare `2`."""
    if reply.truncated:
        return ""
    text = _QUOTED.sub(
        lambda quote: quote[0] if _ONLY_VERDICT.fullmatch(quote[0]) else "",
        after_reasoning(reply.text),
    )
    return plain(last_box(text.replace("\\fbox", "")) or text).replace(" ", "")
