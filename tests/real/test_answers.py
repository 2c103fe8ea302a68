"""The grader, the audit and the trace builder on public data."""

from itertools import pairwise

import pytest

from refine_core import Response
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_problem
from refine_core.data.sources import load_eval
from refine_core.grading.grader import grade_all
from refine_core.methods.refine import solutions
from tests.helpers import lines, refine, report

pytestmark = pytest.mark.real


def problems(path):
    return load_eval([Source(path=str(path))], read_problem, 0, None)


def disagreements(rows):
    """Rows are question, gold, response and whether the source calls it right."""
    grades = grade_all([Response(i, *row[:3]) for i, row in enumerate(rows)])
    return [
        (gold, found.extracted)
        for (_, gold, _, right), found in zip(rows, grades, strict=True)
        if found.verdict != ("correct" if right else "wrong")
    ]


def test_gsm8k_model_solutions(data):
    rows = [
        (
            row["question"],
            row["ground_truth"].rpartition("A: ")[2],
            value["solution"],
            value["is_correct"],
        )
        for row in lines(data / "gsm8k_model_solutions/test.jsonl")
        for value in row.values()
        if isinstance(value, dict)
    ]
    assert (len(rows), disagreements(rows)) == (1600, [])


def test_gsm8k_think_traces(data):
    stored = lines(data / "gsm8k_think_traces/test.jsonl")
    rows = [(row["question"], row["gt"], row["code"][0], row["score"][0]) for row in stored]
    # The source also accepts 100 times the gold, as if it were a percentage.
    assert (len(rows), disagreements(rows)) == (500, [("20", "2000")])


def test_think_traces_without_their_box_are_read_as_prose(data):
    stored = lines(data / "gsm8k_think_traces/test.jsonl")
    bare = [row["code"][0].partition("</think>")[0].replace("<think>", "") for row in stored]
    rows = [
        (r["question"], r["gt"], text, r["score"][0]) for r, text in zip(stored, bare, strict=True)
    ]
    assert len(disagreements(rows)) <= 15


def test_math_solutions_match_their_own_gold_and_not_the_next(data):
    found = problems(data / "math500/test.jsonl")
    own = [(p.question, p.gold, p.solution, True) for p in found]
    boxed = [(p.question, p.gold, f"\\boxed{{{p.gold}}}", True) for p in found]
    assert (len(own), disagreements(own + boxed)) == (300, [])
    pairs = pairwise(found)
    others = [(p.question, p.gold, q.solution, False) for p, q in pairs if p.gold != q.gold]
    assert set(disagreements(others)) <= {("5", "x=5")}


@pytest.mark.parametrize("name", ["gsm8k/train.jsonl", "math500/test.jsonl"])
def test_every_real_solution_makes_a_sound_trace(data, name):
    assert set(solutions.faults(problems(data / name), six_blocks=True)) == {None}


@pytest.mark.parametrize(
    ("name", "right", "count", "groups"),
    [
        ("gsm8k_think_traces/test", 432, 500, 0),
        ("gsm8k_model_solutions/test", 620, 1600, 4),
        ("r1_traces/deepseek_r1", 5, 5, 0),
        ("r1_traces/deepseek_r1_8b", 5, 5, 0),
    ],
)
def test_real_outputs_are_audited_as_they_are(data, tmp_path, name, right, count, groups):
    refine("audit", "--responses", data / f"{name}.jsonl", "--output", tmp_path)
    found = report(tmp_path)
    accuracy = found["metrics"]["accuracy"]
    assert (accuracy["value"], accuracy["n"], len(found["groups"])) == (
        right / count,
        count,
        groups,
    )
    for model, metrics in found["groups"].items():
        labels = [row[model]["is_correct"] for row in lines(data / f"{name}.jsonl")]
        assert metrics["accuracy"]["value"] == sum(labels) / len(labels)
    assert all(m["value"] is not None or m["reason"] for m in found["metrics"].values())
