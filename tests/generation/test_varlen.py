"""The attention that a GPU takes, as far as a CPU can run it."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eval.gpu_check import attention
from eval.gpu_check.models import TINY
from refine_core.models.fast import packing, varlen
from refine_core.models.fast.packing import Pack
from tests.generation.test_packing import (
    FITTING,
    assert_greedy_is_generates,
    assert_scores_are_the_plain_models,
)
from tests.training.tools import architecture

ROWS = st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=1, max_size=6).filter(any)


@pytest.fixture(autouse=True, scope="module")
def on_cpu():
    with patch.object(attention, "device", lambda: torch.device("cpu")):
        yield


@given(ROWS)
def test_one_call_gives_any_rows_their_own_keys_and_gradients(rows):
    with attention.counted_kernel() as kernel:
        gaps = attention.gaps(rows, TINY.causal, torch.float32)
    assert (kernel.call_count, max(gaps.values()) < 1e-5) == (1, True)


@pytest.mark.parametrize("kind", FITTING)
def test_a_model_is_as_right_with_one_call_in_each_layer(kind):
    model = architecture(kind, **FITTING[kind])
    with attention.counted_kernel() as kernel:
        assert_scores_are_the_plain_models(model)
        assert kernel.call_count == 2
        assert_greedy_is_generates(model)


def test_torchs_own_function_takes_the_call_and_its_gradient(monkeypatch):
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    pack = Pack([[1, 2, 3], [1, 2, 4, 5]], meta := torch.device("meta"))
    parts = [torch.empty(1, heads, 5, 8, device=meta, requires_grad=True) for heads in (4, 2, 2)]
    output = pack.attend(None, *parts, 0.0, None)
    assert output.shape == (1, 5, 4, 8)
    assert [x.shape for x in torch.autograd.grad(output.sum(), parts)] == [x.shape for x in parts]


@pytest.mark.parametrize(
    ("is_cuda", "head", "dropout", "torch_agrees", "expected"),
    [
        (True, 64, 0.0, True, True),
        (False, 64, 0.0, True, False),
        (True, 20, 0.0, True, False),
        (True, 64, 0.1, True, False),
        (True, 64, 0.0, False, False),
    ],
)
def test_the_kernel_gets_only_what_it_takes(is_cuda, head, dropout, torch_agrees, expected):
    each = torch.empty(1, 2, 3, head).as_subclass(
        type("Own", (torch.Tensor,), {"is_cuda": is_cuda})
    )
    with patch.object(varlen, "can_use_flash_attention", return_value=torch_agrees):
        assert varlen.has_kernel(each, each, each, dropout) == expected


@pytest.mark.parametrize("own", [1, 4, 8, 9])
@pytest.mark.parametrize("attend", [packing.causal_attention, packing._causal_on_gpu])
def test_the_queries_are_those_of_the_last_keys(attend, own):
    query, key, value = torch.randn(own, 4, 8), *torch.randn(2, 9, 2, 8)
    found = attend(*(x.transpose(0, 1)[None] for x in (query, key, value)), 0.0, 0.3)
    seen = torch.ones(9, 9, dtype=torch.bool).tril()[-own:]
    expected = attention.written_out(query, key, value, seen, 0.3)
    torch.testing.assert_close(found[0].transpose(0, 1), expected)
