import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import Response, audit_responses
from refine_core.audit.report.curves import read_curves
from refine_core.audit.report.page.listing import blocks_of
from refine_core.audit.report.page.plots import Axis
from refine_core.grading.trace import TAGS
from refine_core.storage.store import FolderStore
from tests.helpers import jsonl, trace


def test_a_response_is_shown_block_by_block_and_whole():
    assert [tag for tag, _ in blocks_of(trace())] == [*TAGS]
    assert blocks_of("a</think>b") == [("think", "a"), ("reply", "b")]
    assert blocks_of("x<plan>p</plan></facts><think>cut") == [
        ("reply", "x"),
        ("plan", "p"),
        ("reply", "</facts><think>cut"),
    ]


@pytest.mark.parametrize(
    "filler", ['"' * 9000, "<plan>𝒳</plan>" * 40, ""], ids=["long", "blocks", "short"]
)
def test_the_page_stays_small_and_holds_each_verdict(tmp_path, filler):
    count = 300 if len(filler) > 1000 else 2000
    rows = [Response(i, f"{i}{filler}", "4", f"{filler} \\boxed{{5}}") for i in range(count)]
    audit_responses([*rows, Response("last", "q", "4", "4")], output=tmp_path)
    page = (tmp_path / "report.html").read_bytes()
    assert len(page) < 4_000_000
    assert f"of {count + 1}, and responses.jsonl has all".encode() in page
    assert page.count(b'data-kind="correct"') == 1


@given(st.lists(st.floats(-1e6, 1e6).map(lambda x: round(x, 6)), min_size=1))
def test_an_axis_holds_its_values(values):
    axis = Axis.over("y", values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(-1e-3 <= axis.share(value) <= 1 + 1e-3 for value in values)


def test_a_long_curve_is_thinned_by_means_and_skips_what_was_not_a_number(tmp_path):
    (tmp_path / "grpo").mkdir()
    steps = [{"step": n, "loss": 0, "reward": n} for n in range(1, 1001)]
    jsonl(
        tmp_path / "grpo/metrics.jsonl", [*steps, {"step": 1001, "reward": None, "eval_reward": 2}]
    )
    [curve] = read_curves(FolderStore(tmp_path), ["traces", "grpo"])
    assert (curve.name, len(curve.train), curve.train[0]) == ("reward", 200, (5, 3))
    assert curve.held_out == [(1001, 2)]
