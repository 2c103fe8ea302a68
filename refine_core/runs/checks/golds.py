"""Gold answers that the job's scorer cannot judge, and the user's own scorer and metrics."""

from collections import defaultdict
from collections.abc import Sequence

from refine_core.audit.scored import add_metrics, score
from refine_core.data.columns.code_tests import CODE_SCORER, tests_in
from refine_core.data.records import Problem, Response
from refine_core.errors import InputError, RefineError, excerpt
from refine_core.grading.grader import grade_all
from refine_core.grading.scorers import AUTO, FREE_TEXT
from refine_core.runs.checks.findings import Findings
from refine_core.user_code.functions import is_own

_TOLERATED_SHARE = 0.05
_UNMATCHED = "do not match themselves in the grader", "Balance their braces, or rewrite them."
_WHOLE_TEXTS = (
    "are whole texts or code, which the scorer `auto` cannot judge",
    "Set `scorer` to `exact` or to a function of your own, as FILE.py:NAME. Or keep only the final "
    "answer as the gold, or end each text with a line `#### ANSWER`.",
)
_NOT_JSON = "are not valid JSON", "Correct them, or set another `scorer`."


def check_golds(
    key: str, problems: Sequence[Problem], scorer: str, are_learnt: bool, found: Findings
) -> None:
    """Public data sets have a few such golds, so only many stop a job that learns from them."""
    if scorer == CODE_SCORER:
        _check_tests(key, problems, found)
        return
    by_gold = {problem.gold: problem for problem in problems if problem.gold}
    if not by_gold or is_own(scorer):
        return
    unrelated = grade_all(
        [Response.to(p, "Something else") for p in by_gold.values()], scorer=scorer
    )
    math = [p for p, x in zip(by_gold.values(), unrelated, strict=True) if x.scorer == "math"]
    boxed = grade_all([Response.to(p, f"\\boxed{{{p.gold}}}") for p in math], scorer="math")
    faulty: dict[tuple[str, str], set[str | None]] = defaultdict(set)
    for problem, grade in zip(math, boxed, strict=True):
        if grade.verdict != "correct":
            faulty[_UNMATCHED].add(problem.gold)
    for gold, grade in zip(by_gold, unrelated, strict=True):
        if grade.reason and grade.scorer != "math":
            faulty[_WHOLE_TEXTS if grade.reason == FREE_TEXT else _NOT_JSON].add(gold)
    for (cause, fix), golds in faulty.items():
        own = [problem for problem in problems if problem.gold in golds]
        message = (
            f"{key}: {len(own):,} of {len(problems):,} golds {cause}, first the one with id "
            f"{excerpt(own[0].id)}: {excerpt(own[0].gold)}. {fix}"
        )
        if are_learnt and len(own) > _TOLERATED_SHARE * len(problems):
            found.faults.add(InputError(message))
        else:
            found.warnings.append(message)
    if not faulty:
        chosen = " or ".join(sorted({str(grade.scorer) for grade in unrelated}))
        found.lines.append(
            f"{key}: every gold matches itself in the grader, by the scorer {chosen}"
        )


def _check_tests(key: str, problems: Sequence[Problem], found: Findings) -> None:
    """Conversations and preferences are read without a look at their tests."""
    with found.faults.caught():
        for problem in problems:
            tests_in(problem.columns, f"{key}, the row with id {excerpt(problem.id)}")
        found.lines.append(f"{key}: every row has tests for the scorer {CODE_SCORER}")


def try_functions(problem: Problem, scorer: str, metrics: Sequence[str]) -> None:
    """Call the user's scorer and metrics on two made-up responses, before hours of training."""
    responses = [Response.to(problem, text) for text in (problem.gold or "1", "I do not know.")]
    try:
        # The sandbox and the tests have checks of their own.
        add_metrics(score(responses, AUTO if scorer == CODE_SCORER else scorer, "strict"), metrics)
    except RefineError as error:
        raise InputError(
            f"{error}\nA scorer or a metric gets lists, and each completion is a list of one turn: "
            "its text is completion[0]['content']."
        ) from None
