"""Verdicts on responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from refine_core.data.records import Response
from refine_core.errors import InputError
from refine_core.grading import cues, trace, upstream
from refine_core.grading.math import literal
from refine_core.grading.math.pool import shared_pool
from refine_core.grading.scorers import AUTO, NO_GOLD, Score, score_all

Verdict = Literal["correct", "wrong", "unscored"]
Rules = Literal["strict", "upstream"]
TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class Grade:
    """What the grader found in one response."""

    extracted: str | None
    verdict: Verdict
    confidence: float | None
    """The stated confidence, from 0 to 1."""
    well_formed: bool
    """Whether the response is a six-block trace, with no block empty."""
    citations: frozenset[str]
    """Which of `understanding`, `facts` and `plan` the think block cites."""
    attempted: bool
    """Whether all six blocks have content and there is an answer."""
    reason: str | None = None
    """Why the verdict is `unscored`."""
    scorer: str | None = None
    """The one that gave the verdict; under `auto`, the one that the gold's kind chose."""


def grade_all(
    responses: Sequence[Response],
    *,
    scorer: str = AUTO,
    rules: Rules = "strict",
    timeout: float = TIMEOUT_SECONDS,
) -> list[Grade]:
    """Return one grade for each response, in order."""
    check_rules(scorer, rules)
    if any(response.fault for response in responses):
        whole = [response for response in responses if not response.fault]
        grades = iter(grade_all(whole, scorer=scorer, rules=rules, timeout=timeout))
        return [
            _grade(r, "", Score(None, r.fault, None), rules) if r.fault else next(grades)
            for r in responses
        ]
    texts = [trace.whole_text(r.response, r.reasoning) for r in responses]
    if rules == "strict":
        scores = score_all(responses, texts, scorer, timeout)
    else:
        scores = _upstream_scores(responses, texts, timeout)
    return [_grade(*each, rules) for each in zip(responses, texts, scores, strict=True)]


def check_rules(scorer: str, rules: Rules) -> None:
    if rules == "upstream" and scorer not in (AUTO, "math"):
        raise InputError(
            f"The upstream rules grade only math, and the scorer is {scorer}. Remove one of them."
        )


def confidence_in(text: str, rules: Rules) -> float | None:
    """What a grade's `confidence` would be."""
    return _structure(text, rules).confidence


def are_real_numbers(answers: Sequence[str]) -> list[bool]:
    """Whether each answer's LaTeX evaluates to a float."""
    hard = list({(answer,) for answer in answers if not literal.is_plain_number(answer)})
    found = dict(zip(hard, shared_pool().map("is_real_number", hard, TIMEOUT_SECONDS), strict=True))
    return [found.get((answer,), True) is True for answer in answers]


def _upstream_scores(
    responses: Sequence[Response], texts: Sequence[str], timeout: float
) -> list[Score]:
    answers = [*map(upstream.extract_answer, texts)]
    pairs = {(r.gold, x) for r, x in zip(responses, answers, strict=True) if r.gold and x}
    known = {pair: upstream.compare(*pair) for pair in pairs}
    hard = [pair for pair, is_equal in known.items() if is_equal is None]
    outcomes = shared_pool().map("equal_upstream", hard, timeout)
    known |= {pair: outcome is True for pair, outcome in zip(hard, outcomes, strict=True)}
    return [
        Score(answer, NO_GOLD, None)
        if r.gold is None
        else Score(answer, bool(known.get((r.gold, answer or ""))), "math")
        for r, answer in zip(responses, answers, strict=True)
    ]


def _structure(text: str, rules: Rules) -> trace.Structure:
    return trace.read_structure(text) if rules == "strict" else upstream.read_structure(text)


def _grade(response: Response, text: str, score: Score, rules: Rules) -> Grade:
    structure = _structure(text, rules)
    answer, outcome = score.answer, score.outcome
    gave_up = answer is None or (outcome is not True and cues.GIVES_UP.search(answer) is not None)
    reason = outcome if isinstance(outcome, str) else None
    return Grade(
        extracted=answer,
        verdict="unscored" if reason else "correct" if outcome else "wrong",
        confidence=structure.confidence if response.confidence is None else response.confidence,
        well_formed=structure.well_formed,
        citations=structure.citations,
        attempted=structure.filled and not gave_up,
        reason=reason,
        scorer=score.scorer,
    )
