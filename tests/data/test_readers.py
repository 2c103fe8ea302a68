import pytest

from refine_core import InputError
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_problem
from refine_core.data.sources import load_eval, load_responses
from tests.data.test_forms import PAIRS, parquet
from tests.helpers import jsonl


def read(path, **columns):
    found = load_eval([Source(path=str(path), columns=columns)], read_problem, 0, None)
    return [(problem.id, problem.question, problem.gold) for problem in found]


def test_a_data_set_folder_by_the_hubs_loader(tmp_path):
    (tmp_path / "test.parquet").write_bytes(parquet())
    assert [found[1:] for found in read(f"hf://{tmp_path}")] == PAIRS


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
        ("a.jsonl", b'{"question": "q", "gold": [1, 2]}', "line 1, field 'gold': expected text"),
        ("a.jsonl", b'{"question": " ", "gold": 1}', "field 'question': is empty"),
        ("a.jsonl", b'{"question": "q", "gold": NaN}', "field 'gold': is empty"),
        ("a.jsonl", b'{"question": "\\ud83d", "gold": 1}', "half of a Unicode"),
        ("a.jsonl", b'{"question": "q", "target": 1}', "--column gold=NAME"),
        ("a.jsonl", b'{"question": "q", "answer": 1, "ground_truth": 2}', "could both be the gold"),
        ("a.csv", b"question,gold\nq,1\nq,1,250\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b"question;gold\nq;1,250\n", "could be a decimal"),
        ("a.csv", b'question,gold\n"q,1\n', "line 2: broken quoting"),
        ("a.csv", b"question,gold,gold\nq,1,2\n", "'gold' is there twice"),
        ("a.json", b'[{"question": "q", "gold": 1},\n{"question"]', "line 2: not valid JSON"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        ("a.csv", b"<!DOCTYPE html>", "a web page"),
        ("a.gz", b"\x1f\x8b\x08\x00", "damaged gzip"),
        ("a.parquet", b"PAR1 no", "damaged Parquet"),
        ("a.xlsx", b"PK\x03\x04", "save it again as xlsx"),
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
