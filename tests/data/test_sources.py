from collections import Counter

import pytest

from refine_core import InputError
from refine_core.config.job import Data
from refine_core.data.layouts.problems import read_conversation, read_problem
from refine_core.data.sources import load_splits
from refine_core.data.synthetic.arithmetic import MOST_PROBLEMS, word_problems
from tests.helpers import jsonl


def file(tmp_path, name, count):
    rows = [{"question": f"{name} {i}", "gold": i} for i in range(count)]
    return str(jsonl(tmp_path / f"{name}.jsonl", rows))


def splits(seed=0, **data):
    return load_splits(Data.parse(data, "job"), read_problem, seed)


def test_weights_repeat_or_thin_a_source(tmp_path):
    train = [
        {"path": file(tmp_path, "a", 10), "name": "a", "weight": 2},
        {"path": file(tmp_path, "b", 10), "name": "b", "weight": 0.5},
    ]
    found = splits(train=train, eval="builtin:arithmetic").train
    assert Counter(problem.columns["source"] for problem in found) == {"a": 20, "b": 5}


def test_row_limits_take_a_seeded_sample(tmp_path):
    def ids(seed):
        found = splits(seed, train=file(tmp_path, "a", 99), eval="builtin:arithmetic", max_train=9)
        return [problem.id for problem in found.train]

    assert ids(0) == ids(0) != ids(1)
    assert len(set(ids(0))) == 9


def test_without_eval_data_no_copy_of_a_held_question_is_trained_on(tmp_path):
    found = splits(train={"path": file(tmp_path, "a", 50), "weight": 3})
    assert (len(found.train), len(found.eval)) == (135, 5)
    assert not {p.question for p in found.train} & {p.question for p in found.eval}
    with pytest.raises(InputError, match=r"Give data\.eval"):
        splits(train=file(tmp_path, "one", 1))


def test_no_built_in_calculation_is_in_both_splits_under_any_seed():
    def calculations(split, seed):
        parts = (row["solution"].split() for row in word_problems(split, 3000, seed))
        return {(operator, frozenset((a, b))) for _, _, a, operator, b, *_ in parts}

    assert not calculations("train", 0) & (calculations("eval", 0) | calculations("eval", 1))


def test_built_in_problems_are_right_and_even_over_levels():
    rows = word_problems("eval", MOST_PROBLEMS, 0)
    assert set(Counter(row["level"] for row in rows).values()) == {MOST_PROBLEMS // 8}
    for row in rows[:500]:
        a, b = (int(word.rstrip(".")) for word in row["question"].split() if word[0].isdigit())
        expected = a + b if "more" in row["question"] else a * b
        assert row["gold"] == str(expected)


def test_conversations_that_end_alike_are_different_problems(tmp_path):
    def row(i):
        texts = (f"Name {i}.", "No.", "Are you sure?", "Yes.")
        roles = ("user", "assistant") * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}

    data = Data.parse({"train": str(jsonl(tmp_path / "a.jsonl", map(row, range(50))))}, "job")
    found = load_splits(data, read_conversation, 0)
    assert (len(found.train), len(found.eval)) == (45, 5)
