import csv
import json
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError, grade
from refine_core.config.job import Source
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.problems import read_document
from refine_core.data.records import Answer
from refine_core.data.sources import load_preferences, load_training
from refine_core.data.synthetic.arithmetic import split_of
from refine_core.data.synthetic.flaws import FLAWS, pair_problems
from tests.helpers import fields_of, jsonl

SHARED = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
POST = {"info": {"post": "Long.", "title": "T"}, "summaries": [{"text": " b"}, {"text": " a"}]}
WEBGPT = {"question": {"full_text": "q"}, "answer_0": "b", "answer_1": "a"}
WEBGPT |= {"score_0": -0.5, "score_1": 0.5}


def turns(*texts, first=0):
    roles = ("user", "assistant") * 9
    return [{"role": role, "content": x} for role, x in zip(roles[first:], texts, strict=False)]


def read(row, reader=None):
    return (reader or PreferenceReader())(fields_of(row, "f.jsonl, line 7"), 7)


def in_order(record):
    return [answer.text for answer in sorted(record.answers, key=lambda answer: answer.rank)]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{SHARED} d", "rejected": f"{SHARED} e"},
        {"chosen": f" {SHARED} d", "rejected": f"{SHARED} e".strip()},
        {"prompt": SHARED, "chosen": " d", "rejected": " e"},
        {"prompt": turns(*"abc"), "chosen": turns("d", first=1), "rejected": turns("e", first=1)},
        {
            "prompt": turns("a"),
            "chosen": turns(*"bcd", first=1),
            "rejected": turns(*"bce", first=1),
        },
        {"prompt": "a", "chosen": turns(*"abcd"), "rejected": turns(*"abce")},
        {"chosen": json.dumps(turns(*"abcd")), "rejected": json.dumps(turns(*"abce"))},
        {
            "conversations": turns(*"abc"),
            "chosen": {"from": "gpt", "value": "d"},
            "rejected": {"from": "gpt", "value": "e"},
        },
    ],
)
def test_shared_turns_are_the_prompt_and_only_the_last_is_an_answer(row):
    [found] = read(row)
    assert (list(found.prompt), found.answers) == (turns(*"abc"), (Answer("d", 0), Answer("e", 1)))


def test_a_speakers_name_within_a_message_opens_no_turn():
    text = "\n\nHuman: Say Human: or\nAssistant: to me\n\nHuman: now\n\nAssistant: "
    [found] = read({"chosen": f"{text}Human: hi", "rejected": f"{text}no"})
    assert list(found.prompt) == turns("Say Human: or\nAssistant: to me\n\nnow")
    assert in_order(found) == ["Human: hi", "no"]


@pytest.mark.parametrize(
    "row",
    [
        POST | {"choice": 1},
        WEBGPT,
        {"prompt": "q", "answers": [{"text": "b", "score": 2.5}, {"text": "a", "score": 7}]},
        {"prompt": "q", "answers": [{"answer": "b", "rank": 2}, {"answer": "a", "rank": 1}]},
        {"prompt": "q", "responses": ["b", "a"], "scores": [-1, 0]},
        {"prompt": "q", "answers": '["b", "a"]', "ranks": "[2, 1]"},
        {
            "instruction": "q",
            "completions": [{"response": x, "overall_score": n} for n, x in enumerate("ba")],
        },
        {"question": "q"} | {x: {"solution": x, "is_correct": x == "a"} for x in "ba"},
        {"question": "q", "prediction 1": "b", "prediction 2": "a", "preference": [2]},
    ],
)
def test_the_better_answer_is_found_in_each_layout(row):
    [found] = read(row)
    assert (in_order(found), [answer.rank for answer in found.answers]) == (["a", "b"], [1, 0])


def test_a_system_turn_of_the_prompt_is_kept():
    prompt = [{"role": "system", "content": "S"}, *turns("a")]
    [found] = read({"prompt": prompt, "chosen": turns("a", "b"), "rejected": turns("a", "c")})
    assert list(found.prompt) == prompt


def test_code_keeps_its_indentation():
    texts = ["    y = x\n    return y\n", " no\nway"]
    rows = [dict(zip(("chosen", "rejected"), texts, strict=True))]
    rows.append({"answers": texts, "ranks": [0, 1]})
    found = [in_order(read({"prompt": "q"} | row)[0]) for row in rows]
    assert found == [["    y = x\n    return y", "no\nway"]] * 2


def test_a_post_always_gets_the_same_request():
    prompts = [
        read(POST | {"choice": choice, "info": {"post": f"Post {n}."}})[0].prompt[0]["content"]
        for n in range(20)
        for choice in (0, 1)
    ]
    assert prompts[::2] == prompts[1::2]
    assert len({prompt.partition("\n\nPost")[0] for prompt in prompts}) == 4


def test_each_of_webgpts_answers_has_its_own_quotes():
    quotes = {"quotes_0": {"title": ["T", "U"], "extract": ["x", "y"]}}
    [found] = read(WEBGPT | quotes | {"quotes_1": [{"title": "V", "extract": "z"}]})
    assert [answer.sources for answer in found.answers] == ["[1] T: x\n[2] U: y", "[1] V: z"]


def test_written_feedback_and_a_reference(tmp_path):
    with (path := tmp_path / "a.csv").open("w") as file:
        header = ["Prompt", "Chosen", "Rejected", "Rejected Feedback", "Reference"]
        csv.writer(file).writerows([header, ["q", "[1, 2]", "007", "Off topic.", "r"]])
    [found] = load_preferences(Source(path=str(path)))
    assert found.answers == (Answer("[1, 2]", 0), Answer("007", 1, "Off topic."))
    assert found.reference == "r"


@given(st.lists(st.sampled_from([0, 1, 2]), min_size=6, max_size=6))
def test_votes_keep_every_strict_pair_whether_or_not_they_fit_a_ranking(votes):
    row = {"question": "q", "preference": votes} | {f"prediction {n}": n for n in "1234"}
    expected = {
        pair if vote == 1 else pair[::-1]
        for pair, vote in zip(combinations("1234", 2), votes, strict=True)
        if vote
    }
    reader = PreferenceReader()
    records = read(row, reader)
    assert {(a.text, b.text) for record in records for a, b in record.pairs} == expected
    assert reader.counts("f.jsonl") == ({"split_into_pairs": 1} if len(records) > 1 else {})


@pytest.mark.parametrize(
    ("row", "remark", "kept"),
    [
        ({"chosen": f"{SHARED} d", "rejected": SHARED}, "dropped_empty", 0),
        ({"chosen": f"{SHARED} d", "rejected": f"{SHARED} d"}, "dropped_same_text", 0),
        (
            {"chosen": f"{SHARED} d\n\nAssistant: f", "rejected": f"{SHARED} e"},
            "dropped_diverged",
            0,
        ),
        ({"chosen": turns(*"abcd"), "rejected": turns(*"axce")}, "dropped_diverged", 0),
        ({"chosen": f"{SHARED} d\n\nHuman: z", "rejected": f"{SHARED} e"}, "dropped_diverged", 0),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "")}, "dropped_empty", 0),
        (
            {"prompt": "q", "answer": "so " * 9, "chosen": "a", "rejected": "b"},
            "gold_as_reference",
            1,
        ),
        (WEBGPT | {"score_0": 0.5}, "dropped_tied", 0),
        ({"prompt": "q", "answers": ["a", "", "b"], "ranks": [0, 1, 2]}, "lost_answers", 1),
    ],
)
def test_what_cannot_be_learnt_from_is_counted_and_named(capsys, row, remark, kept):
    reader = PreferenceReader(strict=True)
    assert (len(read(row, reader)), reader.counts("f.jsonl")) == (kept, {remark: 1})
    reader.warn()
    assert "(line 7)." in capsys.readouterr().err


def test_a_source_with_nothing_to_learn_from_is_refused(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [WEBGPT | {"score_0": 0.5}])
    with pytest.raises(InputError, match=r"a.jsonl has no row that can be used"):
        load_training(Source(path=str(path)), PreferenceReader(strict=True), 0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (POST | {"choice": 2}, "'choice': '2' names no summary"),
        (POST | {"choice": 0, "info": {}}, "'info': expected an object with a `post`"),
        (WEBGPT | {"score_1": None}, "'score_1': expected a number"),
        (WEBGPT | {"quotes_0": {"title": ["T"], "extract": []}}, "'quotes_0': expected a `title`"),
        (
            {"prompt": "q", "responses": ["a", "b"], "scores": [1]},
            "'scores': expected a number for",
        ),
        ({"prompt": "q", "responses": ["a", "b"], "scores": [1, float("nan")]}, "a number as"),
        ({"question": "q", "prediction 1": "a", "prediction 2": "b", "preference": [3]}, "a vote"),
        ({"chosen": "\n\nHuman: a", "rejected": "\n\nHuman: b"}, "must end with a turn of the as"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(InputError, match=f"f.jsonl, line 7.*{message}"):
        read(row)


KEYS = ["text", "rank", "score", "role", "content", "post", "title", "extract", "feedback"]
VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 0.5, True, "", "a", "user", "assistant", "\ud800", "[", SHARED]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
ROWS = [POST | {"choice": 0}, WEBGPT | {"quotes_0": []}, {"chosen": SHARED, "rejected": SHARED}]
ROWS += [{"prompt": "q", "answers": ["a", "b"], "scores": [0, 1]}]
ROWS += [
    {"question": "q", "prediction 1": "", "prediction 2": "", "preference": [1], "passages": []}
]


@pytest.mark.parametrize("row", ROWS)
@given(value=VALUES)
def test_any_cell_gives_records_of_text_or_a_message(row, value):
    for column in row:
        try:
            records = read(row | {column: value}, PreferenceReader(strict=True))
        except InputError as error:
            assert "f.jsonl, line 7" in str(error)
        else:
            assert all(a.text.encode() for record in records for a in record.answers)


def test_general_text_skips_only_blank_rows(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": " One. "}, {"text": " "}, {"text": "Two."}])
    assert load_training(Source(path=str(path)), read_document, 0) == ["One.", "Two."]
    with pytest.raises(InputError, match="line 1: no text among the columns"):
        load_training(Source(path=str(jsonl(path, [{"body": "x"}]))), read_document, 0)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_built_in_pair_has_a_right_and_a_wrong_solution(split):
    rows = pair_problems(split, 200, seed=0)
    for side, verdict in (("chosen", "correct"), ("rejected", "wrong")):
        assert {grade(row[side], row["gold"]).verdict for row in rows} == {verdict}
    assert {row["flaw"] for row in rows} == set(FLAWS)


def test_no_training_solution_shows_a_calculation_of_the_evaluation():
    texts = [
        row[side] for row in pair_problems("train", 2000, 0) for side in ("chosen", "rejected")
    ]
    sums = (text.split()[2:5] for text in texts)
    assert {split_of(int(a), sign, int(b)) for a, sign, b in sums} == {"train"}
