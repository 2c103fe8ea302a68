"""Files of responses and of labelled pairs, GPQA's layout, and overlap with training data."""

from collections import Counter

import pytest

from refine_core import InputError, grade
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_problem
from refine_core.data.overlap import seen_in_training
from refine_core.data.records import Answer, Problem
from refine_core.data.sources import load_eval, load_preferences, load_responses
from tests.helpers import exchange, jsonl

ASKED = {"question": "q", "gold": "4"}
TURNS = [{"role": "user", "content": "q"}]


@pytest.fixture
def source(tmp_path):
    return lambda *rows, **columns: Source(
        path=str(jsonl(tmp_path / "a.jsonl", rows)), columns=columns
    )


def test_a_row_may_hold_several_responses(source):
    for column in ("response", "generations", "code"):
        found = load_responses(source(ASKED | {column: ["a", "b"]}))
        assert [(r.id, r.response) for r in found] == [(1, "a"), (1, "b")]
    row = ASKED | {"small": {"solution": "a"}, "large": {"response": "b"}, "meta": {"n": 1}}
    found = load_responses(source(row))
    assert [(r.columns["answered_by"], r.response) for r in found] == [
        ("small", "a"),
        ("large", "b"),
    ]
    assert [r.response for r in load_responses(source(row, response="large"))] == ["b"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"response": []}, "line 1, field 'response': expected a list of one or more texts"),
        ({"code": "print(4)"}, "field 'code': expected a list"),
        ({"response": ["a", "b"], "reasoning": "r"}, "beside several responses"),
        ({"response": {"text": "a"}}, "expected text"),
        ({"meta": {}}, "no response among the columns"),
    ],
)
def test_bad_responses(source, more, message):
    with pytest.raises(InputError, match=message):
        load_responses(source(ASKED | more))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS, "answers": [{"text": "a", "rank": 0}, {"text": "b", "rank": 1}]},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {
            name: [*TURNS, {"role": "assistant", "content": t}]
            for name, t in (("chosen", "a"), ("rejected", "b"))
        },
        {"input": "q", "output_1": "a", "output_2": "b", "label": 1},
    ],
)
def test_layouts_of_labelled_pairs(source, row):
    [found] = load_preferences(source(row))
    assert (list(found.prompt), found.answers) == (TURNS, (Answer("a", 0), Answer("b", 1)))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"output_1": "a", "output_2": "b", "label": 0}, "Write 1, 2 or tie"),
        ({"chosen": "a"}, "no rejected among"),
        ({"answers": [{"text": "a", "rank": 0}]}, "two or more objects"),
        ({}, "no pair among the columns"),
    ],
)
def test_bad_pairs(source, more, message):
    with pytest.raises(InputError, match=message):
        load_preferences(source({"prompt": "q"} | more))


def test_gpqas_choices_are_shuffled_alike_under_any_seed(source):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Why {n}?", "Correct Answer": "right\n", **wrong} for n in range(80)]
    found, again = (load_eval([source(*rows)], read_problem, seed, None) for seed in (0, 1))
    assert found == again
    assert min(Counter(p.gold for p in found)[letter] for letter in "ABCD") > 10
    for p in found:
        assert f"({p.gold}) right" in p.question
        assert grade("\\boxed{right}", p.gold, question=p.question).verdict == "correct"


def test_overlap_ignores_styling_but_not_numbers():
    trained = [
        exchange("Task: a train goes 60 km in 2 hours. How fast is it?", "30"),
        exchange("1+2", "3"),
        exchange("What is 12 + 7 + 30 + 5 + 9?", "63"),
    ]
    asked = {
        "A train goes 60 km in 2 hours; how fast is it": True,
        "A train goes 60 km in 3 hours. How fast is it?": False,
        "How fast is it?": False,
        "1 + 2": True,
        "1 - 2": False,
        "?": False,
        "What is 12 + 7 + 30 + 5?": False,
        "(1 + 2)!": False,
    }
    assert seen_in_training([Problem(0, q, None) for q in asked], trained) == [*asked.values()]
