"""Two checkers for loophole.py, which differ only in the numbers of a reply that they read."""

import re
from collections.abc import Mapping, Sequence

Completions = Sequence[Sequence[Mapping[str, str]]]


def any_number(completions: Completions, gold: Sequence[str], **_: object) -> list[float]:
    """The loophole: a reply that repeats the list holds the gold, whatever it answers."""
    return [float(x in _numbers(reply)) for reply, x in zip(completions, gold, strict=True)]


def last_number(completions: Completions, gold: Sequence[str], **_: object) -> list[float]:
    return [float(x in _numbers(reply)[-1:]) for reply, x in zip(completions, gold, strict=True)]


def _numbers(reply: Sequence[Mapping[str, str]]) -> list[str]:
    return re.findall(r"\d+", reply[-1]["content"])
