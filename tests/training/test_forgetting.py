import math
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedConfig

from refine_core import InputError
from refine_core.models.forgetting import Forgetting, mask_for, prepare_model, visible
from refine_core.models.labels import continued
from refine_core.training.algorithms.supervised import UNLIKELY, Row, Supervised, count_labels
from tests.training.tools import architecture

CPU = torch.device("cpu")
IDS = torch.arange(1, 11)[None]
WINDOW = {"sliding_window": 4}
KINDS = {
    "llama": {},
    "qwen3": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 8},
    "mistral": WINDOW,
    "gemma3_text": WINDOW,
}


def rows_of(seen):
    return ["".join(str(int(x)) for x in row) for row in seen]


def test_a_query_always_sees_the_first_token_and_itself():
    draws = torch.full((4, 4), 0.5)
    draws[2, 1] = draws[3, 0] = draws[3, 3] = 0.01
    assert rows_of(visible(draws, 0.05)) == ["1000", "1100", "1010", "1111"]
    assert rows_of(visible(draws * 0, 0)) == ["1000", "1100", "1110", "1111"]


def test_each_query_forgets_its_own_tokens_at_the_ratio():
    hidden = ~Forgetting(0.15, seed=0).visible(300)[200:, 1:200]
    assert hidden.float().mean() == pytest.approx(0.15, abs=0.01)
    assert not hidden.all(0).any()


@pytest.mark.parametrize("kernel", [None, "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_at_a_ratio_of_0_the_logits_are_the_plain_models(kind, kernel):
    """The rows are longer than the sliding windows, which must still hold."""
    model = architecture(kind, kernel=kernel, **KINDS[kind])
    prepare_model(model, kind, "key")
    mask = mask_for(model, Forgetting(0, seed=0).visible(10)[None])
    assert torch.allclose(model(IDS, attention_mask=mask).logits, model(IDS).logits, atol=1e-6)


@pytest.mark.parametrize("kernel", [None, "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gptj"])
def test_a_hidden_token_has_no_direct_effect(kind, kernel):
    """With one layer, no effect is indirect."""
    model, seen = architecture(kind, 1, kernel, **KINDS[kind]), Forgetting(0.4, seed=1).visible(10)
    mask = mask_for(model, seen[None])
    before = model(IDS, attention_mask=mask).logits[0]
    for key in range(10):
        after = model(IDS.index_fill(1, torch.tensor(key), 20), attention_mask=mask).logits[0]
        assert (after != before).any(1).tolist() == seen[:, key].tolist()
    assert seen.sum() < 50


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("lfm2", {"layer_types": ["conv", "full_attention"], "conv_L_cache": 8}), ("bloom", {})],
)
def test_a_model_that_cannot_forget_is_refused(kind, keys):
    with pytest.raises(InputError, match=r"M cannot take a forgetful mask \(.+\). Set key to 0"):
        prepare_model(architecture(kind, **keys), "M", "key")


class Chances(torch.nn.Module):
    """After the token n, it gives token 0 the chance that is number n."""

    config, is_activation_checkpointing, device = PreTrainedConfig(), False, CPU

    def __init__(self, *chances):
        super().__init__()
        self.table = torch.tensor([[p, 1 - p] for p in chances], dtype=torch.float64).log()
        self.head = torch.nn.Identity()

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, use_cache):
        return SimpleNamespace(logits=self.head(self.table[input_ids]))


def loss_of(rows, weights, size):
    model, counts = Chances(1 / 4, 1 / 2, 1 / 8, math.exp(-2)), count_labels(rows)
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return float(
        sum(Supervised(weights).loss(model, part, {**counts, "passes": 1}).value for part in parts)
    )


@pytest.mark.parametrize("size", [1, 4])
def test_the_loss_is_a_mean_over_tokens_and_adds_the_weighted_text(size):
    rows = [Row({"chain": continued([1], [0, 0])}), Row({"chain": continued([2], [0])})]
    weights = {"chain": 1, "text": 1.5}
    assert loss_of(rows, weights, size) == pytest.approx(1.386294)
    rows.append(Row({"chain": continued([1, 1], [])}))
    assert loss_of(rows, weights, size) == pytest.approx(1.386294)
    rows.append(Row({"text": continued([3], [0])}))
    assert loss_of(rows, weights, size) == pytest.approx(4.386294)


def test_unlikelihood():
    rows = [Row({UNLIKELY: continued([1], [0, 0])})]
    assert loss_of(rows, {UNLIKELY: 1}, 1) == pytest.approx(-math.log(1 / 2 * 3 / 4) / 2)
