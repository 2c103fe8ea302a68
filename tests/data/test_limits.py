import json

import pytest

from eval.benchmarks.reading import CAP, PAST_A_LIMIT, command_for, measure
from refine_core.config import limits
from tests.data.test_forms import read


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_bounded_memory(tmp_path, name):
    (path := tmp_path / name).write_bytes(PAST_A_LIMIT[name]())
    found = measure(*command_for(path), cap=CAP)
    assert (found.code, found.said.startswith(f"Error: {path}")) == (2, True), found.said
    assert any(word in found.said for word in ("limit", "at most", "may have", "holds itself"))


def test_input_at_the_limits_is_read(tmp_path):
    question, deep = "a" * (limits.ROW_CHARACTERS - 200), limits.NESTING - 1
    row = f'{{"question": "{question}", "gold": 1, "more": {"[" * deep}{"]" * deep}}}'
    assert json.loads(row)["gold"] == 1
    assert read(tmp_path / "a.jsonl", row) == [(question, "1")]
    assert read(tmp_path / "a.csv", f"question,gold\n{question},1") == [(question, "1")]
