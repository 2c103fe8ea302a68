"""What vLLM is sent must be what it would read from the exported model's files."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import load, load_file, save
from transformers import AutoModelForCausalLM

from refine_core.models.value_head import add_value_head
from refine_core.rollouts.sync.weights import named_weights, stream_weights
from tests.rollouts.policies import adapted, policy_of
from tests.training.tools import architecture

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "moe_intermediate_size": 8, "n_routed_experts": 4}
LATENT |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
MODELS = {
    "tied": ("qwen3", {"tie_word_embeddings": True}, "all-linear"),
    "embeddings": ("llama", {}, ["embed_tokens", "lm_head", "q_proj"]),
    "conv1d": ("gpt2", {}, "all-linear"),
    "renamed": ("gpt_neox", {}, "all-linear"),
    "experts": ("mixtral", EXPERTS, "all-linear"),
    "buffers": ("deepseek_v3", LATENT, "all-linear"),
}


def sent(model, dtype=torch.float32):
    return dict(named_weights(stream_weights(policy_of(model), dtype)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("kind", "keys", "targets"), MODELS.values(), ids=MODELS)
def test_the_weights_are_those_of_the_saved_model(tmp_path, kind, keys, targets, lora):
    architecture(kind, layers=1, **keys).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model = adapted(model, targets) if lora else model
    (deepcopy(model).merge_and_unload() if lora else model).save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    torch.testing.assert_close(sent(model), saved)
    for block in stream_weights(policy_of(model), torch.float32):
        assert load(save({n: w.contiguous() for n, w in block.items()})).keys() == block.keys()
    if kind == "mixtral":
        name = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
        assert saved[name].equal(load_file(tmp_path / "model.safetensors")[name]) != lora


def test_a_hundred_syncs_leave_bf16_base_weights_as_they_were():
    model = adapted(architecture("llama", layers=1).bfloat16())
    before = deepcopy(model.state_dict())
    for _ in range(100):
        weights = sent(model, torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    layer = "model.layers.0.mlp.up_proj"
    assert not weights[f"{layer}.weight"].equal(
        before[f"base_model.model.{layer}.base_layer.weight"]
    )


def test_matrices_are_cast_and_the_value_head_stays_behind():
    model = architecture("llama")
    names = model.state_dict().keys()
    add_value_head(model)
    weights = sent(model, torch.bfloat16)
    assert weights.keys() == names
    assert {(w.ndim, w.dtype) for w in weights.values()} == {
        (2, torch.bfloat16),
        (1, torch.float32),
    }


def test_each_weight_comes_through_the_backend_and_only_when_it_is_due():
    policy, asked = policy_of(adapted(architecture("llama"))), []
    policy.gather = lambda weight: asked.append(weight) or torch.zeros_like(weight)
    blocks = stream_weights(policy, torch.float32)
    assert list(next(blocks)) == ["model.embed_tokens.weight", "model.norm.weight"]
    assert len(asked) == 2
    assert not any(weight.any() for _, weight in named_weights(blocks))
    assert sorted(map(id, asked)) == sorted(map(id, policy.model.parameters()))
