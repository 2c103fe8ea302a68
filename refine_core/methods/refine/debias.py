"""Undoing the upward skew of confidence that comes from keeping only correct traces."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

SCORES = range(11)


def target_counts(all_scores: Sequence[int], kept: int, alpha: float) -> list[int]:
    """How many kept traces get each score: the spread of all traces, blended with an even one."""
    seen, weight = Counter(all_scores), Fraction(str(alpha))
    ideal = [
        kept * (weight * seen[score] / len(all_scores) + (1 - weight) / len(SCORES))
        for score in SCORES
    ]
    counts = [round(share) for share in ideal]
    counts[max(SCORES, key=seen.__getitem__)] -= sum(counts) - kept
    if min(counts) >= 0:
        return counts
    counts = [int(share) for share in ideal]
    by_remainder = sorted(SCORES, key=lambda score: counts[score] - ideal[score])
    for score in by_remainder[: kept - sum(counts)]:
        counts[score] += 1
    return counts


def debias(kept_scores: Sequence[int], all_scores: Sequence[int], alpha: float) -> list[int]:
    """Return each kept trace's new score. Their ranking stays as it was."""
    if not kept_scores:
        return []
    counts = target_counts(all_scores, len(kept_scores), alpha)
    ascending = [score for score in SCORES for _ in range(counts[score])]
    ranking = sorted(range(len(kept_scores)), key=kept_scores.__getitem__)
    new_scores = dict(zip(ranking, ascending, strict=True))
    return [new_scores[index] for index in range(len(kept_scores))]
