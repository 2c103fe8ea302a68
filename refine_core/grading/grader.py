"""Verdicts on responses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from refine_core.data.records import Response
from refine_core.grading import trace, upstream
from refine_core.grading.math import choices, literal
from refine_core.grading.math.extract import extract_answer
from refine_core.grading.math.pool import Outcome, shared_pool

Verdict = Literal["correct", "wrong", "unscored"]
Rules = Literal["strict", "upstream"]
TIMEOUT_SECONDS = 5.0
_GIVING_UP = re.compile(
    r"\b(?:unknown|unsure|no idea|give up|n/a"
    r"|(?:not|cannot|\w+n't) (?:know|sure|tell|say|solve))\b",
    re.IGNORECASE,
)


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


def grade_all(
    responses: Sequence[Response], *, rules: Rules = "strict", timeout: float = TIMEOUT_SECONDS
) -> list[Grade]:
    """Return one grade for each response, in order."""
    strict = rules == "strict"
    texts = [trace.whole_text(r.response, r.reasoning) for r in responses]
    first = [_first_look(r, text, strict) for r, text in zip(responses, texts, strict=True)]
    pairs = [(r.gold or "", answer or "") for r, (answer, _) in zip(responses, first, strict=True)]
    hard = list({pair for pair, (_, known) in zip(pairs, first, strict=True) if known is None})
    outcomes = shared_pool().map("equal" if strict else "equal_upstream", hard, timeout)
    if not strict:
        outcomes = [outcome is True for outcome in outcomes]
    settled = dict(zip(hard, outcomes, strict=True))
    return [
        _grade(text, answer, settled[pair] if known is None else known, strict)
        for text, pair, (answer, known) in zip(texts, pairs, first, strict=True)
    ]


def are_real_numbers(answers: Sequence[str]) -> list[bool]:
    """Whether each answer's LaTeX evaluates to a float."""
    hard = list({(answer,) for answer in answers if not literal.is_plain_number(answer)})
    found = dict(zip(hard, shared_pool().map("is_real_number", hard, TIMEOUT_SECONDS), strict=True))
    return [found.get((answer,), True) is True for answer in answers]


def _first_look(response: Response, text: str, strict: bool) -> tuple[str | None, Outcome | None]:
    """Extract the answer, and judge it unless that takes algebra."""
    gold = response.gold
    if gold is None:
        return extract_answer(text), "the problem has no gold answer"
    if not strict:
        answer = upstream.extract_answer(text)
        return answer, answer is not None and upstream.compare(gold, answer)
    options = choices.find_options(response.question)
    letter = choices.gold_letter(gold, options)
    option = options.get(letter or "")
    words = literal.is_words(gold) if option is None else not re.search(r"\d", option)
    answer = extract_answer(text, choices=letter is not None, words=words)
    if answer is None:
        return None, False
    if letter is None:
        return answer, literal.compare(gold, answer)
    if (named := choices.named_letter(answer, options)) or letter not in options:
        return answer, named == letter
    return answer, literal.compare(gold, answer) if gold == options[letter] else False


def _grade(text: str, answer: str | None, outcome: Outcome, strict: bool) -> Grade:
    structure = trace.read_structure(text) if strict else upstream.read_structure(text)
    gave_up = answer is None or (outcome is not True and _GIVING_UP.search(answer) is not None)
    reason = outcome if isinstance(outcome, str) else None
    return Grade(
        extracted=answer,
        verdict="unscored" if reason else "correct" if outcome else "wrong",
        confidence=structure.confidence,
        well_formed=structure.well_formed,
        citations=structure.citations,
        attempted=structure.filled and not gave_up,
        reason=reason,
    )
