"""Which problem goes to which stage."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from refine_core.data.records import Id, Problem
from refine_core.data.sources import shuffled
from refine_core.errors import InputError, excerpt
from refine_core.grading.grader import are_real_numbers
from refine_core.methods.refine.settings import RefineJob, TraceGrpo

_LONGEST_GOLD = 10


@dataclass(frozen=True)
class Parts:
    """No question is in two of these."""

    warmup: list[Problem]
    traced: list[Problem]
    fresh: list[Problem]
    filtered_out: int


def divide(problems: Sequence[Problem], job: RefineJob) -> Parts:
    usable = _usable(problems, job)
    copies: dict[str, list[Problem]] = {}
    for problem in shuffled(usable, job.seed):
        copies.setdefault(problem.question, []).append(problem)
    groups = list(copies.values())
    spare = len(groups) - min(job.grpo.problems - job.grpo.hard_problems, len(groups) // 5)
    warm = 0 if job.uses_teacher else job.warmup.problems or max(1, spare // 4)
    end = warm + job.traces.problems if job.traces.problems else spare
    warmup, traced, fresh = (
        [problem for group in part for problem in group]
        for part in (groups[:warm], groups[warm:end], groups[end:])
    )
    if not traced:
        raise InputError(
            f"data.train has {len(groups)} different problems, and none is left to trace after "
            f"{warm} for the warm-up. Add problems, or lower warmup.problems."
        )
    return Parts(warmup, traced, fresh, len(problems) - len(usable))


def _usable(problems: Sequence[Problem], job: RefineJob) -> Sequence[Problem]:
    if not job.uses_teacher:
        if bare := [problem for problem in problems if not problem.solution]:
            raise InputError(
                f"data.train: {len(bare)} of {len(problems)} problems have no worked `solution`, "
                f"first the one with id {excerpt(bare[0].id)}. Add solutions, or let a teacher "
                "write the traces: `teacher: {model: NAME}`, with a `url` if it is served."
            )
        return problems
    if not job.traces.numeric_only:
        return problems
    short = [problem for problem in problems if len(problem.gold or "") <= _LONGEST_GOLD]
    numeric = are_real_numbers([problem.gold or "" for problem in short])
    if not any(numeric):
        raise InputError(
            f"data.train: no gold is a number of at most {_LONGEST_GOLD} characters. "
            "Set traces.numeric_only to false to keep other answers."
        )
    return [problem for problem, keep in zip(short, numeric, strict=True) if keep]


def for_grpo(
    parts: Parts, hard_ids: Collection[Id], settings: TraceGrpo, seed: int
) -> list[Problem]:
    """The first hard problems and the first fresh ones, shuffled.

    Other problems make up for a lack of either, so the count never depends on how tracing went,
    and the Plain baseline gets the same budget.
    """
    hard = [problem for problem in parts.traced if problem.id in hard_ids]
    easy = [problem for problem in parts.traced if problem.id not in hard_ids]
    wanted = settings.hard_problems
    ranked = hard[:wanted] + parts.fresh + hard[wanted:] + easy
    return shuffled(ranked[: settings.problems], seed)
