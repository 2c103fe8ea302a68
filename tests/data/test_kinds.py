"""Other tools' layouts, through `refine data convert` and `inspect`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import call, jsonl, refine

USER, REPLY = (
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "So \\boxed{4}."},
)
SYSTEM, WRONG = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "5"}
CHAT = {"messages": [USER, REPLY]}
PAIR = {
    "prompt": [USER],
    "answers": [{"text": REPLY["content"], "rank": 0}, {"text": "5", "rank": 1}],
}
VERL = {
    "data_source": "sums",
    "prompt": [SYSTEM, USER],
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 0, "answer": "Two and two are 4."},
}
SHAREGPT = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": REPLY["content"]}]
LAYOUTS = {
    "ShareGPT": ([{"conversations": SHAREGPT}], "conversations", CHAT),
    "Alpaca": (
        [{"instruction": "2+2?", "input": None, "output": REPLY["content"]}],
        "conversations",
        CHAT,
    ),
    "OpenAI messages": ([CHAT], "conversations", CHAT),
    "messages as a problem": (
        [CHAT],
        "problems",
        {"question": "2+2?", "gold": "4", "solution": REPLY["content"]},
    ),
    "messages as a response": (
        [CHAT | {"answer": 4}],
        "responses",
        {"question": "2+2?", "gold": "4", "response": REPLY["content"]},
    ),
    "turns in a cell": (
        [{"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])}],
        "conversations",
        CHAT,
    ),
    "TRL text": ([{"text": "The sky."}], "text", {"text": "The sky."}),
    "TRL prompt only": ([{"prompt": [USER]}], "prompts", {"question": "2+2?"}),
    "TRL completion": ([{"prompt": "2+2?", "completion": REPLY["content"]}], "conversations", CHAT),
    "TRL completion as turns": ([{"prompt": [USER], "completion": [REPLY]}], "conversations", CHAT),
    "TRL preference": (
        [{"prompt": [USER], "chosen": [REPLY], "rejected": [WRONG]}],
        "preferences",
        PAIR,
    ),
    "TRL implicit prompt": (
        [{"chosen": "2+2? So \\boxed{4}.", "rejected": "2+2? 5"}],
        "preferences",
        PAIR,
    ),
    "TRL implicit prompt as turns": (
        [{"chosen": [USER, REPLY], "rejected": [USER, WRONG]}],
        "preferences",
        PAIR,
    ),
    "TRL unpaired": (
        UNPAIRED := [
            {"prompt": [USER], "completion": [REPLY], "label": True},
            {"prompt": "Alone?", "completion": "No", "label": False},
            {"prompt": [USER], "completion": [WRONG], "label": False},
        ],
        "preferences",
        PAIR,
    ),
    "TRL unpaired, to imitate": (UNPAIRED, "conversations", CHAT),
    "a rating in each row": (
        [
            {"question": "2+2?", "response": r["content"], "rating": n}
            for r, n in ((REPLY, "5"), (WRONG, "1"))
        ],
        "preferences",
        PAIR,
    ),
    "TRL stepwise": (
        [
            {"prompt": "2+2?", "completions": ["a", "b"], "labels": [True, ok]}
            for ok in (True, False)
        ],
        "conversations",
        {"messages": [USER, {"role": "assistant", "content": "a\n\nb"}]},
    ),
    "verl": ([VERL], "problems", {"question": "2+2?", "gold": "4", "system": "Be brief."}),
    "a passage": (
        [{"context": "Ann has 4.", "question": "Ann's?", "answer": 4}],
        "problems",
        {"question": "Ann has 4.\nAnn's?", "gold": "4"},
    ),
    "SVAMP as problems": (
        [{"Body": "Ann has 4.", "Question": "Ann's?", "Equation": "4", "Answer": 4}],
        "problems",
        {"question": "Ann has 4. Ann's?", "gold": "4"},
    ),
    "MAWPS as problems": (
        [
            {
                "Question": "Twice number0 ?",
                "Numbers": "2.0",
                "Equation": "+ number0 number0",
                "Answer": 4,
            }
        ],
        "problems",
        {"question": "Twice 2 ?", "gold": "4"},
    ),
    "choices": (
        [{"question": "q", "A": "1", "B": "0", "answer": "B"}],
        "choices",
        {"question": "q", "choices": ["1", "0"], "gold": 1},
    ),
}


def convert(path, kind, *more):
    return [
        *map(json.loads, call("data", "convert", path, "--as", kind, *more).stdout.splitlines())
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_loads_as_it_is_and_its_records_read_back_alike(tmp_path, name):
    rows, kind, record = LAYOUTS[name]
    assert convert(jsonl(tmp_path / "a.jsonl", rows), kind) == [{"id": 1} | record]
    assert convert(jsonl(tmp_path / "b.jsonl", [record]), kind) == [{"id": 1} | record]


def test_verls_parquet_with_a_column_inside_another(tmp_path):
    pq.write_table(pa.Table.from_pylist([VERL]), path := tmp_path / "train.parquet")
    [found] = convert(path, "problems", "--column", "solution=extra_info.answer")
    assert (found["gold"], found["solution"]) == ("4", "Two and two are 4.")
    assert "gold from 'reward_model.ground_truth'" in call("data", "inspect", path).stdout


def test_rows_that_are_left_out_are_counted(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", UNPAIRED)
    assert (
        "2 rows are left out, as their label"
        in call("data", "convert", path, "--as", "conversations").stderr
    )
    assert (
        "1 of its rows are left out, as no other"
        in call("data", "convert", path, "--as", "preferences").stderr
    )


@pytest.mark.parametrize(
    ("rows", "layout", "kind"),
    [
        ([{"conversations": SHAREGPT}], "ShareGPT", "conversations"),
        ([CHAT], "OpenAI messages", "conversations"),
        (LAYOUTS["Alpaca"][0], "Alpaca", "conversations"),
        (LAYOUTS["TRL preference"][0], "TRL's preferences", "preferences"),
        ([VERL], "verl", "problems"),
        ([{"question": "q", "answer": "So.\n#### 4"}], "GSM8K", "problems"),
        ([{"question": "q", "gold": 4, "response": "4"}], "plain columns", "responses"),
    ],
)
def test_inspect_names_the_layout(tmp_path, rows, layout, kind):
    said = " ".join(call("data", "inspect", jsonl(tmp_path / "a.jsonl", rows)).stdout.split())
    assert f"Layout {layout} Kind {kind} " in said


def test_inspect_counts_all_that_a_file_holds(tmp_path):
    rows = ["One?;1;a", "One?;1;b", "One?;2;c", "Three more?;333;d", *["Empty?;;e"] * 12]
    (path := tmp_path / "a.csv").write_text("\n".join(["Problem;Answer;level", *rows]))
    said = " ".join(refine("data", "inspect", path).stdout.split())
    for part in (
        "Format a table with semicolons, UTF-8",
        "Kind problems",
        "question from 'Problem'",
        "Other columns 'level'",
        "Rows 16, of which 12 are bad Records 4",
        f"1 records copy an earlier one, first {path}, line 3",
        f"1 records ask an earlier question, with another gold, first {path}, line 4",
        "question 4 4 11 11 gold 1 1 3 3",
        f"The first 10 bad rows: {path}, line 6, field 'Answer': is empty",
        '{"id": 1, "question": "One?", "gold": "1"}',
    ):
        assert part in said


def test_convert_prints_nothing_of_a_file_with_a_bad_row(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"question": "q", "gold": gold} for gold in (1, None)])
    assert call("data", "convert", path, "--as", "problems", code=2).stdout == ""
    assert len(convert(path, "problems", "--skip-bad-rows")) == 1
    assert (
        "Did you mean 'problems'" in call("data", "convert", path, "--as", "problem", code=2).stderr
    )


def test_an_audit_says_in_its_report_that_rows_were_skipped(tmp_path):
    rows = [{"question": "q", "gold": gold, "response": "1"} for gold in (1, None)]
    call(
        "audit",
        "--responses",
        jsonl(tmp_path / "a.jsonl", rows),
        "--skip-bad-rows",
        "--output",
        tmp_path / "o",
    )
    assert "1 of 2 rows are bad, and skipped" in (tmp_path / "o/report.json").read_text()
