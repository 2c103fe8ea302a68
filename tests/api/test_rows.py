import datetime
import math
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import refine_core as refine
from tests.helpers import jsonl, lines

ROWS = [{"question": f"Is {n} é?", "answer": f"no {n}", "level": n} for n in range(12)]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(data, **keys):
    job = {"name": "t", "method": "sft", "model": "tiny:causal", "data": data}
    return refine.load_job(job | keys)


def stored(rows):
    return lines(load({"train": rows}).data.train[0].path)


def splits(job):
    return refine.JobData.problems(job).splits


@pytest.mark.parametrize(
    "given",
    [
        lambda: ROWS,
        lambda: tuple(ROWS),
        lambda: COLUMNS,
        lambda: {"path": ROWS},
        lambda: [ROWS],
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(ROWS).set_index("question"),
        lambda: pa.table(COLUMNS),
        lambda: datasets.Dataset.from_list(ROWS),
        lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(11, -1, -1)),
        lambda: datasets.Dataset.from_list(ROWS).with_format("torch"),
        lambda: jsonl(Path("other.jsonl"), ROWS),
    ],
)
def test_every_form_of_rows_is_read_as_the_file_is(given):
    wanted = splits(load({"train": str(jsonl(Path("rows.jsonl"), ROWS))}))
    assert splits(load({"train": given()})) == splits(load(given())) == wanted


def test_a_datasets_transform_and_choice_of_columns_count():
    dataset = datasets.Dataset.from_list(ROWS)
    shout = dataset.with_transform(lambda x: {"question": [q.upper() for q in x["question"]]})
    assert stored(shout)[0] == {"question": "IS 0 É?"}
    assert stored(dataset.with_format("numpy", ["level"]))[1] == {"level": 1}


@pytest.mark.parametrize("name", ["test", "validation"])
def test_two_splits_are_train_and_eval(name):
    parts = {"train": ROWS[:9], name: ROWS[9:]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(x) for k, x in parts.items()})
    found = splits(load(both))
    assert [len(found.train), len(found.eval)] == [9, 3]
    with pytest.raises(refine.InputError, match=r"data.train has the splits .* Give one"):
        load({"train": both})
    both["dev"] = both[name]
    with pytest.raises(refine.InputError, match=r"data has the splits dev, .* Say which"):
        load(both)


def test_several_sources_keep_their_options_and_do_not_depend_on_the_output():
    data = {"train": [ROWS[:6], {"path": ROWS[6:], "weight": 2, "name": "late"}], "eval": ROWS[:1]}
    found = splits(load(data))
    assert [p.columns["source"] for p in found.train] == ["data.train.0"] * 6 + ["late"] * 12
    assert splits(load(data, output=Path("elsewhere"))) == found


@pytest.mark.parametrize("name", ["path", "meta"])
@pytest.mark.parametrize("value", ["a.py", None, ["A", "B"], {"a": 1}, [{"a": 1}]], ids=str)
def test_a_column_may_be_named_path_and_may_hold_dicts(name, value):
    rows = [row | {name: value} for row in ROWS]
    for given in (rows, COLUMNS | {name: [value] * len(ROWS)}):
        assert stored(given) == lines(load(given).data.train[0].path) == rows


def test_a_bad_row_gets_a_files_message_under_its_key_and_number():
    rows = [*ROWS[:2], {"question": "Why?", "answer": " "}, *ROWS[2:]]
    said = []
    for given in (rows, jsonl(Path("rows.jsonl"), rows)):
        with pytest.raises(refine.InputError) as caught:
            splits(load({"train": ROWS, "eval": given}))
        said.append(str(caught.value).splitlines()[0])
    assert said[0].startswith("data.eval, row 3")
    assert said[0] == said[1].replace("rows.jsonl, line", "data.eval, row")
    assert (
        len(splits(load({"train": ROWS, "eval": {"path": rows, "skip_bad_rows": True}})).eval) == 12
    )


def test_numbers_keep_their_values():
    row = {"a": np.int64(2**60 + 1), "b": np.float32(0.1), "c": np.True_, "d": (1, Path("x"))}
    row |= {"e": np.array([[0.1]], np.float32), "f": torch.tensor([0.1]), "g": pd.NA, "h": math.inf}
    [found] = stored([row | {"i": np.nan}])
    assert math.isnan(found.pop("i"))
    assert found["c"] is True
    assert [*found.values()] == [2**60 + 1, 0.1, True, [1, "x"], [[0.1]], [0.1], None, math.inf]


def test_a_tables_gaps_are_none_and_its_columns_keep_their_types():
    frame = pd.DataFrame({"a": [1, 2], "b": np.array([0.1, np.nan], "f4"), "c": ["x", None]})
    wanted = [{"a": 1, "b": 0.1, "c": "x"}, {"a": 2, "b": None, "c": None}]
    for table in (frame, pa.Table.from_pandas(frame), datasets.Dataset.from_pandas(frame)):
        assert repr(stored(table)) == repr(wanted)


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (datetime.date(2024, 1, 2), "isoformat"),
        (np.datetime64("2024-01-02T00:00:00.000000001"), "isoformat"),
        (np.timedelta64(3, "ns"), "isoformat"),
        ([{"deep": b"x"}], "Decode"),
        ({"a"}, "sorted"),
        (Decimal("1.10"), "text, or a float"),
        ({1: "a"}, "the name 1 is not text"),
        (object(), "a list or a dict"),
    ],
)
def test_a_value_that_json_lacks_is_refused_by_row_and_field(value, fix):
    with pytest.raises(refine.InputError, match=f"^data.train, row 2, field 'level': .*{fix}"):
        stored([ROWS[0], ROWS[1] | {"level": value}])
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (list, "has no rows"),
        (lambda: ["What is it?", "Who is it?"], "is no file. Write each row as a dict"),
        (lambda: [[{"role": "user", "content": "Hi"}]], "row 1: expected a dict.*'messages'"),
        (lambda: iter(ROWS), "Make a list"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "Make a list"),
        (lambda: {"question": ["a", "b"], "answer": ["c"]}, "columns differ in length"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "the column 'a' twice"),
        (lambda: pd.Series(["a"]), "cannot read rows from a Series"),
        (lambda: {"path": ROWS, "wieght": 2}, "unknown key 'wieght'"),
    ],
)
def test_what_is_no_rows_is_refused_under_its_key(given, cause):
    with pytest.raises(refine.InputError, match=f"data.train.*{cause}"):
        stored(given())


def test_a_mistyped_key_of_data_is_not_taken_for_a_column():
    with pytest.raises(refine.InputError, match="unknown key 'trian'"):
        load({"trian": ROWS})


def test_any_key_that_takes_a_source_takes_rows():
    job = load(ROWS, method="grpo", sft={"data": ROWS[:3]}, audit={"calibration_data": ROWS[3:]})
    assert lines(job.sft.data[0].path) == ROWS[:3]
    assert lines(job.audit.calibration_data[0].path) == ROWS[3:]


def test_a_pipelines_stages_take_rows_in_each_form():
    both = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS[:9]), test=datasets.Dataset.from_list(ROWS[9:])
    )
    stages = [
        {"kind": "sft", "data": ROWS[:9]},
        {"name": "limited", "kind": "sft", "data": {"path": ROWS[:9], "max_train": 4}},
        {"name": "rl", "kind": "grpo", "data": both},
    ]
    job = load({"eval": ROWS}, method=None, stages=stages)
    assert [lines(stage.data.train[0].path) for stage in (job.sft, job.limited, job.rl)] == [
        ROWS[:9]
    ] * 3
    assert (job.limited.data.max_train, lines(job.rl.data.eval[0].path)) == (4, ROWS[9:])
    with pytest.raises(refine.InputError, match=r"^sft\.data, row 1, field 'a'"):
        load({"eval": ROWS}, method=None, stages=[{"kind": "sft", "data": [{"a": b""}]}])
