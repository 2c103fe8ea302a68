"""Six blocks from a worked solution, by rule. Every word comes from the problem or a template."""

import re
from collections.abc import Sequence
from itertools import groupby

from refine_core.data.layouts.problems import worked_answer
from refine_core.data.records import Problem, Response
from refine_core.grading import trace
from refine_core.grading.grader import grade_all
from refine_core.grading.scorers import AUTO

_SENTENCE_END = re.compile(r"(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?<=[.?!])\s+(?=[A-Z])")
_OPERAND = r"\$?\.?\d+(?:[.,]\d+)*%?"
_CALCULATION = re.compile(rf"(?<![\w.,])({_OPERAND}(?: ?[-+*/x×÷] ?{_OPERAND})+ ?= ?-?{_OPERAND})")
_VERBS = {"+": "add", "-": "subtract", "/": "divide", "÷": "divide"}
_SAFE_SCORE = 5
_OPENING = "Given <understanding> and <facts>, I follow <plan>:"


def write_trace(problem: Problem, six_blocks: bool, score: int | None = None) -> str:
    """With no score, the assessment is the review alone."""
    return trace.render(blocks_of(problem, score)) if six_blocks else worked_answer(problem)


def blocks_of(problem: Problem, score: int | None = None) -> dict[str, str]:
    question, solution = (
        trace.without_tags(t).strip() for t in (problem.question, problem.solution or "")
    )
    sentences = _SENTENCE_END.split(question)
    asked = next((s for s in reversed(sentences) if "?" in s), sentences[-1])
    given = [s for s in sentences if s != asked or re.search(r"\d", s)] or [asked]
    calculations = _CALCULATION.findall(solution)
    # A list that repeats its last line would teach a small model to loop.
    steps = [step for step, _ in groupby(map(_describe, calculations))]
    return {
        "understanding": asked,
        "facts": "\n".join(f"- {sentence}" for sentence in given),
        "plan": "\n".join(
            f"{number}. {step}."
            for number, step in enumerate(steps or ["Derive the answer from the facts"], start=1)
        ),
        "think": f"{_OPENING}\n{solution}",
        "final_answer": f"\\boxed{{{problem.gold}}}",
        "self_assessment": _assessment(calculations, score),
    }


def faults(problems: Sequence[Problem], six_blocks: bool, scorer: str = AUTO) -> list[str | None]:
    """Why each problem's trace is unfit to train on, or None."""
    traces = [Response.to(p, write_trace(p, six_blocks)) for p in problems]
    worked = [Response.to(p, worked_answer(p)) for p in problems]
    grades = (grade_all(responses, scorer=scorer) for responses in (traces, worked))
    return [
        "solution does not reach the gold"
        if solved.verdict != "correct" or written.verdict != "correct"
        else ("malformed" if six_blocks and not written.well_formed else None)
        for written, solved in zip(*grades, strict=True)
    ]


def _describe(calculation: str) -> str:
    operators = re.findall(r"[-+*/x×÷]", calculation.partition("=")[0])
    verbs = dict.fromkeys(_VERBS.get(operator, "multiply") for operator in operators)
    return " and ".join(verbs).capitalize()


def _assessment(calculations: Sequence[str], score: int | None) -> str:
    """Quote the calculation with the most digits, and pass a judgement that agrees with the score.

    The judgement comes straight after the numbers. A small model learns it there from a few hundred
    traces, and fails to learn a bare score some tokens later.
    """
    hardest = max(calculations, key=lambda text: sum(map(str.isdigit, text)), default="this answer")
    if score is None:
        return f"Getting {hardest} was my hardest step."
    judgement = "looks safe" if score >= _SAFE_SCORE else "is risky"
    return f"Getting {hardest} {judgement}.\nConfidence: {score}/10"
