import os
from pathlib import Path

import pytest

from refine_core import InputError
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_choices, read_problem
from refine_core.data.sources import load_training
from tests.helpers import jsonl

TEXTS = ["ice", "fire"]
OBJECTS = [{"text": "ice", "label": "1"}, {"text": "fire", "label": "2"}]


def load(path, layout=read_choices):
    return load_training(Source(path=str(path)), layout, 0)


def test_unifiedqa_has_no_header_and_no_quoting(tmp_path):
    (path := tmp_path / "d.tsv").write_text(
        "Which is cold? \\n (A) ice (B) fire \\n It is winter.\t ice\n"
        '"is (B) cold, or; \\n (a) b (b) see (a) (c) a\tA\n'
    )
    first, second = load(path)
    assert (first.question, first.choices, first.gold) == ("Which is cold?", ("ice", "fire"), 0)
    assert first.passage == "It is winter."
    assert (second.question, second.choices) == ('"is (B) cold, or;', ("b", "see (a)", "a"))
    assert second.gold == 2
    assert (
        load(path, read_problem)[0].question == "It is winter.\nWhich is cold?\n(A) ice\n(B) fire"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"question": {"stem": "Cold?", "choices": OBJECTS}, "answerKey": "1"},
        {
            "question_stem": "Cold?",
            "choices": {"text": TEXTS, "label": ["A", "B"]},
            "answerKey": "A",
        },
        {"question": "Cold?", "choices": {"text": TEXTS, "label": ["1", "2"]}, "answerKey": 1},
        {"query": "Cold?", "cands": TEXTS, "answer": "ice"},
        {"question": "Cold?", "choices": '["ice", "fire"]', "answer": "A"},
        {"question": "Cold?", "options": TEXTS, "gold": 0},
    ],
)
def test_each_layout_gives_the_same_question_for_any_method(tmp_path, row):
    [found] = load(path := jsonl(tmp_path / "d.jsonl", [row]))
    assert (found.question, found.choices, found.gold) == ("Cold?", ("ice", "fire"), 0)
    assert load(path, read_problem) == [found.last_question()]


def test_a_table_may_have_a_column_for_each_choice(tmp_path):
    (path := tmp_path / "d.csv").write_text(
        "question,Option A,Option B,Option C,answer,knowledge\nq,x,y,,B,It is y.\nr,x,y,z,z,\n"
    )
    found = [(row.choices, row.gold, row.knowledge) for row in load(path)]
    assert found == [(("x", "y"), 1, ("It is y.",)), (("x", "y", "z"), 2, ())]


@pytest.mark.parametrize(("answer", "gold"), [("C", 0), ("D", 2), ("x", 0)])
def test_a_repeated_choice_counts_once(tmp_path, answer, gold):
    row = {"question": "q", "choices": ["x", "y", "x", "z"], "answer": answer}
    [found] = load(jsonl(tmp_path / "d.jsonl", [row]))
    assert (found.choices, found.gold, found.merged) == (("x", "y", "z"), gold, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"choices": ["x", "x"]}, "all choices are the same"),
        ({"choices": ["x", " "]}, "a choice is empty"),
        ({"choices": {"text": TEXTS, "label": ["A", "A"]}}, "Give each choice its own"),
        ({"choices": OBJECTS, "answer": "0"}, "Give one of 1, 2"),
        ({"question": {"stem": "q"}}, "a list of 2 to 26"),
        ({"question": {"stem": None, "choices": OBJECTS}}, "text as its stem"),
        ({"choices": ["B", "A"]}, "one choice's letter and another's text"),
        ({"choices": None, "A": "x", "B": "y", "D": "z"}, "choice D, but none for C"),
        ({"choices": None, "A": "x", "B": "y", "option_b": "z"}, "another column is choice b"),
        ({"answer": ""}, "'answer': is empty"),
        ({"knowledge": [1]}, "a list of texts"),
        ({"choices": None}, "'choices': is empty"),
    ],
)
def test_a_bad_row_is_named(tmp_path, changes, message):
    row = {"question": "q", "choices": TEXTS, "answer": "A"}
    with pytest.raises(InputError, match=rf"d\.jsonl, line 2.*{message}"):
        load(jsonl(tmp_path / "d.jsonl", [row, row | changes]))


def test_what_only_looks_like_a_multiple_choice_layout_is_read_as_it_is(tmp_path):
    parts = "Let f be odd.\\n(a) Find f(1).\\n(b) Find f(2)."
    rows = [{"question": parts, "answer": 4}, {"instruction": "Do.", "query": "", "answer": 4}]
    found = load(jsonl(tmp_path / "d.jsonl", rows), read_problem)
    assert [problem.question for problem in found] == [parts, "Do."]
    path = jsonl(tmp_path / "d.jsonl", [{"q": "Q?", "option_a": "x", "option_b": "y", "a": "B"}])
    source = Source(path=str(path), columns={"question": "q", "gold": "a"})
    assert load_training(source, read_choices, 0)[0].choices == ("x", "y")


def test_bad_rows_are_reported_together_each_with_its_reason(tmp_path):
    rows = ["q \\n x\tx", "q \\n (A) x (B) y\tz", "q \\n (A) x (B) y\tx"]
    (path := tmp_path / "d.tsv").write_text("\n".join(rows))
    with pytest.raises(InputError, match=r"line 1.*two choices.*\n.*line 2.*none of the choices"):
        load(path)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "rows", "choices", "merged", "known"),
    [
        ("openbookqa/train_complete.jsonl", 4957, 4, 3, 4957),
        ("commonsenseqa/knowledge_gpt3.dev.csqa.json", 1221, 5, 24, 1221),
        ("qasc/knowledge_gpt3.dev.qasc.json", 926, 8, 0, 926),
        ("social_iqa_unifiedqa/dev.tsv", 1954, 3, 5, 0),
    ],
)
def test_public_files_load_whole(name, rows, choices, merged, known):
    if not (folder := os.environ.get("REFINE_DATA_DIR")):
        pytest.skip("REFINE_DATA_DIR is not set")
    found = load(Path(folder) / name)
    assert (len(found), {len(row.choices) + row.merged for row in found}) == (rows, {choices})
    assert sum(bool(row.merged) for row in found) == merged
    assert sum(bool(row.knowledge) for row in found) == known
