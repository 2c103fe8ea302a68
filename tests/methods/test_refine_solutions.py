from dataclasses import replace

import pytest

from refine_core import grade
from refine_core.data.records import Problem
from refine_core.generation.generator import Completion
from refine_core.generation.loading import load_chat
from refine_core.generation.local import LocalGenerator
from refine_core.methods.refine import solutions
from refine_core.methods.refine.student import _decisive_tokens, solution_traces
from refine_core.models.loading import ModelSpec
from tests.helpers import POWER_TOWER, job_of

PROBLEM = Problem(
    1,
    "Mr. Lee has 48 pens. He sells half. How many has he left with 3 more?",
    "27",
    "He keeps 48/2 = 24 pens.\nThen 24 + 3 = 27.",
)


def test_the_blocks_come_from_the_problem_and_its_solution():
    blocks = solutions.blocks_of(PROBLEM)
    assert blocks["understanding"] == "How many has he left with 3 more?"
    assert blocks["facts"].splitlines()[:2] == ["- Mr. Lee has 48 pens.", "- He sells half."]
    assert blocks["plan"] == "1. Divide.\n2. Add."
    assert solutions.blocks_of(PROBLEM, 3)["self_assessment"].startswith(
        "Getting 48/2 = 24 is risky."
    )
    assert "looks safe" in solutions.blocks_of(PROBLEM, 8)["self_assessment"]
    found = grade(solutions.write_trace(PROBLEM, True, 3), "27")
    assert (found.verdict, found.well_formed, found.confidence) == ("correct", True, 0.3)
    assert len(found.citations) == 3
    assert grade(solutions.write_trace(PROBLEM, True), "27").confidence is None


def test_like_calculations_in_a_row_are_one_step_of_the_plan():
    problem = replace(PROBLEM, solution="1 + 2 = 3, 3 + 6 = 9 and 9 * 3 = 27.")
    assert solutions.blocks_of(problem)["plan"] == "1. Add.\n2. Multiply."


def test_a_solution_that_boxes_another_answer_is_dropped():
    rows = [
        PROBLEM,
        replace(PROBLEM, solution=r"So \boxed{28}."),
        replace(PROBLEM, solution="a</think>"),
    ]
    assert solutions.faults(rows, True) == [None, "solution does not reach the gold", None]


def test_a_label_is_the_students_pass_rate_over_scored_tries():
    tower = f"\\boxed{{{POWER_TOWER}}}"
    tries = ["27"] * 4 + ["27", "1", "1", ""] + ["27", "1", tower, tower] + [tower] * 4

    class Student:
        def generate(self, prompts, sampling, title):
            return [Completion(text) for text, _ in zip(tries, prompts, strict=True)]

    traces = solution_traces(Student(), [PROBLEM] * 4, job_of("refine", traces={"samples": 4}))
    assert [(t.chance, t.hard, t.dropped) for t in traces] == [
        (1.0, False, None),
        (0.25, True, None),
        (0.5, False, None),
        (None, False, "unscored"),
    ]
    assert [grade(t.response, "27").confidence for t in traces] == [1.0, 0.2, 0.5, None]


@pytest.mark.parametrize("six_blocks", [True, False])
def test_the_probability_covers_the_calculations_and_the_answer(six_blocks):
    chat = load_chat(ModelSpec("tiny:causal"))
    _, labels = _decisive_tokens(chat, PROBLEM, six_blocks, PROBLEM)
    assert chat.tokenizer.decode([t for t in labels if t != -100]) == "48/224" + "24+327" + "27"


def test_a_solution_in_words_gets_a_pass_rate_in_place_of_a_probability(monkeypatch):
    student = LocalGenerator.load(ModelSpec("tiny:causal"), 4)
    monkeypatch.setattr(student, "generate", lambda *_: [Completion("red"), Completion("blue")])
    rows = [Problem(0, "Its colour?", "red", "It is red."), PROBLEM]
    job = job_of("refine", traces={"label": "probability", "samples": 2})
    worded, numeric = solution_traces(student, rows, job)
    assert worded.chance == 0.5
    assert 0 < numeric.chance < 1e-6
