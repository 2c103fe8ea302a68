"""What several samples of one problem are worth together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple


class Vote(NamedTuple):
    answer: str
    weight: float
    correct: bool | None


def pass_sizes(samples: int) -> list[int]:
    """The k that pass@k is given for: 2, 4, 8 and so on, and all samples."""
    return sorted({samples, *(2**power for power in range(samples.bit_length()))} - {1})


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def elected(votes: Sequence[Vote]) -> float | None:
    """Whether the heaviest answer is right, or None if it is unscored.

    Equal weights go to the more frequent answer, and a tie that is left counts as a fair draw.
    """
    if not votes:
        return 0.0
    parties: dict[str, list[Vote]] = defaultdict(list)
    for vote in votes:
        parties[vote.answer].append(vote)
    strength = {
        answer: (round(sum(vote.weight for vote in party), 9), len(party))
        for answer, party in parties.items()
    }
    best = max(strength.values())
    known = [v.correct for v in votes if strength[v.answer] == best and v.correct is not None]
    return fmean(known) if known else None
