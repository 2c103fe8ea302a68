"""Gold answers that no response could match."""

from collections.abc import Sequence

from refine_core.data.records import Problem, Response
from refine_core.errors import InputError, excerpt
from refine_core.grading.grader import grade_all
from refine_core.runs.checks.findings import Findings

_MOST_WORDS = 20
_TOLERATED_SHARE = 0.05


def check_golds(key: str, problems: Sequence[Problem], are_learnt: bool, found: Findings) -> None:
    """Public data sets have a few such golds, so only many stop a job that learns from them."""
    if not (by_gold := {problem.gold: problem for problem in problems if problem.gold}):
        return
    long = {gold for gold in by_gold if sum(map(str.isalpha, gold.split())) > _MOST_WORDS}
    short = [problem for gold, problem in by_gold.items() if gold not in long]
    grades = grade_all([Response(p.id, p.question, p.gold, f"\\boxed{{{p.gold}}}") for p in short])
    failing = {p.gold for p, grade in zip(short, grades, strict=True) if grade.verdict != "correct"}
    kinds = (
        (
            failing,
            "do not match themselves in the grader",
            "Balance their braces, or rewrite them.",
        ),
        (
            long,
            "are whole texts, which no answer will match",
            "Keep only the final answer as the gold, or end each text with a line `#### ANSWER`.",
        ),
    )
    for golds, cause, fix in kinds:
        if own := [problem for problem in problems if problem.gold in golds]:
            message = (
                f"{key}: {len(own):,} of {len(problems):,} golds {cause}, first the one with id "
                f"{excerpt(own[0].id)}: {excerpt(own[0].gold)}. {fix}"
            )
            if are_learnt and len(own) > _TOLERATED_SHARE * len(problems):
                found.faults.add(InputError(message))
            else:
                found.warnings.append(message)
    if not (failing or long):
        found.lines.append(f"{key}: every gold matches itself in the grader")
