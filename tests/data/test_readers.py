import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from refine_core import InputError
from refine_core.config import Source
from refine_core.data.layouts import read_problem
from refine_core.data.sources import load_eval, load_responses
from tests.helpers import jsonl

ROWS = [{"question": 'Zoë, "how"\nmany?', "answer": "007"}, {"question": "Half?", "answer": "1/2"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = 'question,answer\n"Zoë, ""how""\nmany?",007\nHalf?,1/2\n'


def read(path, **columns):
    found = load_eval([Source(path=str(path), columns=columns)], read_problem, 0, None)
    return [(problem.id, problem.question, problem.gold) for problem in found]


EXPECTED = [(i, row["question"], row["answer"]) for i, row in enumerate(ROWS, start=1)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", json.dumps(ROWS, indent=2).encode()),
        ("a.json", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace("\n", "\r").encode()),
        ("a.csv", CSV.replace("question,answer", "\n Problem , GOLD\n,").encode()),
        ("a.csv", b'question;answer\n"Zo\xc3\xab, ""how""\nmany?";007\nHalf?;1/2'),
        ("a.txt", 'question\tanswer\n"Zoë, ""how""\nmany?"\t007\nHalf?\t1/2'.encode("utf-16")),
    ],
)
def test_each_way_to_save_gives_the_same_records(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == EXPECTED


def test_parquet_and_a_data_set_folder(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "test.parquet")
    assert read(tmp_path / "test.parquet") == EXPECTED
    assert read(f"hf://{tmp_path}") == EXPECTED


def test_json_numbers_stay_as_typed(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"question": "q", "gold": {n}}}\n' for n in ("1e3", "0.10", "0")))
    assert [gold for *_, gold in read(path)] == ["1e3", "0.10", "0"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl", b'{"question": "q", "gold": 1}\n\n{"question"', "line 3: not valid JSON"),
        ("a.jsonl", b'{"question": "q", "gold": 1}\n7', "line 2: expected an object"),
        ("a.jsonl", b'{"question": "q", "gold": 1, "gold": 2}', "'gold' is there twice"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"question": "q", "gold": [1]}', "line 1, field 'gold': expected text"),
        ("a.jsonl", b'{"question": " ", "gold": 1}', "field 'question': is empty"),
        ("a.jsonl", b'{"question": "q", "gold": NaN}', "field 'gold': is empty"),
        ("a.jsonl", b'{"question": "\\ud83d", "gold": 1}', "half of a Unicode"),
        ("a.jsonl", b'{"question": "q", "target": 1}', "--column gold=NAME"),
        ("a.jsonl", b'{"question": "q", "answer": 1, "ground_truth": 2}', "could both be the gold"),
        ("a.csv", b"question,gold\nq,1\nq,1,250\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b"question;gold\nq;1,250\n", "could be a decimal"),
        ("a.csv", b'question,gold\n"q,1\n', "line 2: broken quoting"),
        ("a.csv", b"question,gold\nq\x81\xff,1\n", "line 2: not UTF-8"),
        ("a.gz", b"\x1f\x8b\x08\x00", "damaged gzip"),
        ("a.parquet", b"PAR1 no", "damaged Parquet"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_columns_can_be_chosen(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"q": "Sum?", "answer": "no", "Target": 3}])
    assert read(path, question="q", gold="Target") == [(1, "Sum?", "3")]
    with pytest.raises(InputError, match="Did you mean 'Target'"):
        read(path, question="q", gold="Targe")
    with pytest.raises(InputError, match="Did you mean 'gold'"):
        read(path, gld="Target")


def test_one_id_cannot_cover_two_problems(tmp_path):
    rows = [{"id": 1, "question": q, "gold": "1", "response": ""} for q in ("a", "a", "b")]
    assert len(load_responses(Source(path=str(jsonl(tmp_path / "a.jsonl", rows[:2]))))) == 2
    with pytest.raises(InputError, match=r"line 3: id 1 has another question .* line 1"):
        load_responses(Source(path=str(jsonl(tmp_path / "a.jsonl", rows))))
