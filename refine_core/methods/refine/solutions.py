"""Six blocks from a worked solution, by rule. Every word comes from the problem or a template."""

import re
from collections.abc import Sequence

from refine_core.data.layouts import worked_answer
from refine_core.data.records import Problem, Response
from refine_core.grading import trace
from refine_core.grading.grader import grade_all

_SENTENCE_END = re.compile(r"(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?<=[.?!])\s+(?=[A-Z])")
_OPERAND = r"\$?\d*[.,]?\d[\d,.]*%?"
_CALCULATION = re.compile(rf"(?<![\w.,])({_OPERAND}(?: ?[-+*/x×÷] ?{_OPERAND})+) ?=")
_VERBS = {"+": "add", "-": "subtract", "/": "divide", "÷": "divide"}
_OPENING = "Given <understanding> and <facts>, I follow <plan>:"


def write_trace(problem: Problem, six_blocks: bool, score: int | None = None) -> str:
    """With no score, the assessment is the review alone."""
    if not six_blocks:
        return worked_answer(problem)
    blocks = blocks_of(problem)
    if score is not None:
        blocks["self_assessment"] += f"\nConfidence: {score}/10"
    return trace.render(blocks)


def blocks_of(problem: Problem) -> dict[str, str]:
    question, solution = (
        trace.without_tags(t).strip() for t in (problem.question, problem.solution or "")
    )
    sentences = _SENTENCE_END.split(question)
    asked = next((s for s in reversed(sentences) if "?" in s), sentences[-1])
    given = [s for s in sentences if s != asked or re.search(r"\d", s)] or [asked]
    calculations = _CALCULATION.findall(solution)
    steps = [_describe(calculation) for calculation in calculations]
    return {
        "understanding": asked,
        "facts": "\n".join(f"- {sentence}" for sentence in given),
        "plan": "\n".join(
            f"{number}. {step}."
            for number, step in enumerate(steps or ["Derive the answer from the facts"], start=1)
        ),
        "think": f"{_OPENING}\n{solution}",
        "final_answer": f"\\boxed{{{problem.gold}}}",
        "self_assessment": _review(calculations),
    }


def faults(problems: Sequence[Problem], six_blocks: bool) -> list[str | None]:
    """Why each problem's trace is unfit to train on, or None."""
    traces = [Response(p.id, p.question, p.gold, write_trace(p, six_blocks)) for p in problems]
    worked = [Response(p.id, p.question, p.gold, worked_answer(p)) for p in problems]
    return [
        "solution does not reach the gold"
        if solved.verdict != "correct" or written.verdict != "correct"
        else ("malformed" if six_blocks and not written.well_formed else None)
        for written, solved in zip(grade_all(traces), grade_all(worked), strict=True)
    ]


def _describe(calculation: str) -> str:
    operators = re.findall(r"[-+*/x×÷]", calculation)
    verbs = dict.fromkeys(_VERBS.get(operator, "multiply") for operator in operators)
    return " and ".join(verbs).capitalize()


def _review(calculations: Sequence[str]) -> str:
    """Name the calculation with the most digits. The review makes no claim that a score could belie."""
    if not calculations:
        return "I did not check the derivation another way."
    hardest = max(calculations, key=lambda calculation: sum(map(str.isdigit, calculation)))
    return f"My hardest step was {hardest}."
