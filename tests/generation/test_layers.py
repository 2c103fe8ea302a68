import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refine_core.generation.decoding import Decoding, decode
from refine_core.models import logprobs as scoring
from refine_core.models.fast import layers
from refine_core.models.labels import continued
from refine_core.models.logprobs import score_rows
from tests.training.tools import architecture

ROWS = [continued([3, 1, 4, 1], [5, 9, 2]), continued([3, 1, 4, 1], [6, 5])]


def backward_in_bf16(model):
    """The gradients, and the bytes that were kept for them beside the weights."""
    kept, weights = {}, [weight for weight in model.parameters() if weight.requires_grad]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = score_rows(model, ROWS).logprobs.sum()
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)]), sum(kept.values())


@pytest.mark.parametrize("frozen", ["none", "q_proj.weight", "embed_tokens"])
def test_training_in_bf16_keeps_no_copy_of_a_weight_and_finds_autocasts_gradients(
    frozen, monkeypatch
):
    monkeypatch.setattr(layers, "_LARGE_LAYER", 0)
    model = architecture("qwen2")
    for name, weight in model.named_parameters():
        weight.requires_grad_(frozen not in name)
    ours, our_bytes = backward_in_bf16(model)
    monkeypatch.setattr(scoring, "for_training", lambda _: nullcontext())
    stock, stock_bytes = backward_in_bf16(model)
    assert (ours - stock).norm() < 1e-2 * stock.norm()
    copied = sum(x.weight.numel() for x in model.model.modules() if layers.is_plain(x))
    assert stock_bytes - our_bytes >= 2 * copied


def test_a_checkpointed_pass_in_bf16_repeats_as_it_first_ran(monkeypatch):
    monkeypatch.setattr(layers, "_LARGE_LAYER", 0)
    plain, _ = backward_in_bf16(model := architecture("qwen2").train())
    model.activation_checkpointing_enable()
    assert (backward_in_bf16(model)[0] - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.parametrize("is_trained", [False, True])
def test_sampling_in_bf16_casts_a_weight_once(is_trained):
    model, casts = architecture("qwen2").requires_grad_(is_trained), []
    model.generation_config.eos_token_id, weight = [], model.model.layers[0].mlp.up_proj.weight

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, given=(), named=None):
            casts.append(operation is torch.ops.aten._to_copy.default and given[0] is weight)
            return operation(*given, **named or {})

    with torch.autocast("cpu"), Counting():
        [sample] = decode(model, [[3, 1, 4]], Decoding(6, 1.0), [random.Random(0)])
    assert (len(sample.ids), sum(casts)) == (6, 1)


@pytest.mark.parametrize("rows", [1, 2, 4, 56, 57, 128, 129])
def test_the_order_of_a_product_does_not_change_it(rows):
    model = torch.nn.Linear(5, 3)
    model.device, states = torch.device("cpu"), torch.randn(rows, 1, 5)
    with torch.no_grad(), layers.for_sampling(model, 1):
        assert not layers.is_plain(model)
        found = model(states)
    torch.testing.assert_close(found, model(states))
