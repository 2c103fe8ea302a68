"""Any number of answers with ranks, scores or pairwise votes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from refine_core.data.columns.fields import Fields, is_whole_text, trimmed
from refine_core.data.layouts.conversations import decoded
from refine_core.data.records import Answer
from refine_core.errors import excerpt

_TEXT_KEYS = ("text", "answer", "response", "solution")
# With each, whether more is better.
_GRADE_KEYS = {"rank": -1, "score": 1, "overall_score": 1, "rating": 1, "is_correct": 1}
OWN_GRADES = ("rank", "score", "label")
_LEADS = {1: 1, 2: -1, 0: 0}


def ranks_of(scores: Sequence[float]) -> list[int]:
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    return [ranks[score] for score in scores]


def own_score(fields: Fields) -> float:
    """Of a row that rates one answer. More is better."""
    field = next(filter(fields.column, OWN_GRADES))
    value = fields.value(field)
    text = str(value).strip().lower()
    with suppress(ValueError):
        if math.isfinite(score := float({"true": "1", "false": "0"}.get(text, text))):
            return -score if field == "rank" else score
    raise fields.error(field, f"expected a number, true or false, got {excerpt(value)}.")


def is_number(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def read_listed(fields: Fields, field: str) -> list[Answer]:
    """A list of objects, or a list of texts beside one of scores or ranks."""
    items = decoded(fields.value(field))
    beside = next((name for name in ("ranks", "scores") if fields.column(name)), None)
    if beside and isinstance(items, list) and all(isinstance(item, str) for item in items):
        grades = decoded(fields.value(beside))
        if not (isinstance(grades, list) and len(grades) == len(items)):
            cause = f"expected a number for each of the {len(items)} answers"
            raise fields.error(beside, f"{cause}, got {excerpt(grades)}.")
        items = [{"text": x, beside[:-1]: grade} for x, grade in zip(items, grades, strict=True)]
    if answers := isinstance(items, list) and _graded(items):
        return answers
    raise fields.error(
        field,
        "expected two or more objects, each with `text` and a number as `rank` or `score`, or "
        f"texts beside a list of `ranks` or `scores`; got {excerpt(items)}.",
    )


def read_columns(values: Mapping[str, Any]) -> list[Answer]:
    """A column for each answer, whose object has its text and its grade."""
    objects = [x for x in values.values() if isinstance(x, dict) and x.keys() & _GRADE_KEYS]
    return _graded(objects)


def _graded(items: Sequence[Any]) -> list[Answer]:
    if len(items) < 2 or not all(isinstance(item, dict) for item in items):
        return []
    text = next((k for k in _TEXT_KEYS if all(is_whole_text(x.get(k)) for x in items)), None)
    grade = next((k for k in _GRADE_KEYS if any(x.get(k) is not None for x in items)), None)
    said = [item.get("feedback") or "" for item in items]
    if not (text and grade and all(is_number(x.get(grade)) for x in items)):
        return []
    if not all(map(is_whole_text, said)):
        return []
    ranks = ranks_of([_GRADE_KEYS[grade] * item[grade] for item in items])
    return [
        Answer(trimmed(item[text]), rank, feedback.strip())
        for item, rank, feedback in zip(items, ranks, said, strict=True)
    ]


def read_votes(fields: Fields, texts: Sequence[str]) -> list[list[Answer]]:
    """Return one ranking if the votes on all pairs fit one, and else each pair alone."""
    pairs, votes = [*combinations(range(len(texts)), 2)], decoded(fields.value("votes"))
    is_list = isinstance(votes, list) and len(votes) == len(pairs) > 0
    if not (is_list and all(type(vote) is int and vote in _LEADS for vote in votes)):
        raise fields.error(
            "votes",
            f"expected a vote on each of the {len(pairs)} pairs of predictions (1 or 2 for the "
            f"winner, 0 for a tie), got {excerpt(votes)}.",
        )
    leads, wins = dict(zip(pairs, map(_LEADS.get, votes), strict=True)), [0] * len(texts)
    for (a, b), lead in leads.items():
        wins[a] += lead == 1
        wins[b] += lead == -1
    if all(lead == (wins[a] > wins[b]) - (wins[a] < wins[b]) for (a, b), lead in leads.items()):
        return [[*map(Answer, texts, ranks_of(wins))]]
    return [
        [Answer(texts[a], int(lead == -1)), Answer(texts[b], int(lead == 1))]
        for (a, b), lead in leads.items()
    ]
