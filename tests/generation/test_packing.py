import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from refine_core.generation.decoding import Decoding, decode
from refine_core.models.fast import chunked_logprobs as picking
from refine_core.models.fast import kv_cache as caching
from refine_core.models.fast import packing, stepping
from refine_core.models.fast.packing import ARCHITECTURES, Pack, can_pack
from refine_core.models.labels import continued
from refine_core.models.logprobs import probe_logits, score_rows, tensors
from tests.training.tools import architecture

CPU = torch.device("cpu")
START = [3, 1, 4, 1, 5, 9, 2, 6]
PROMPTS = [START, [7], [*START, 5, 3], START[:4], START, [2, 7, 1, 8, 2, 8], [*START[:2], 9], [7]]
GROUPED = {"num_attention_heads": 4, "head_dim": 8, "pad_token_id": None}
FITTING = dict.fromkeys(sorted(ARCHITECTURES), GROUPED) | {
    "mistral": GROUPED | {"sliding_window": None},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
MISFITS = {
    "mistral": ({"sliding_window": 4}, "sliding window"),
    "gemma3_text": ({"sliding_window": 4}, "sliding window"),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "sliding"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "recurrent"),
    "gptj": ({"rotary_dim": 8}, "not been tested"),
    "llama": ({"kernel": "eager"}, "kernel is eager"),
}


def assert_greedy_is_generates(model):
    model.generation_config.eos_token_id = [0, 11, 22]
    sampled = decode(model, PROMPTS, Decoding(14, 0), [random.Random(0)] * len(PROMPTS))
    for prompt, sample in zip(PROMPTS, sampled, strict=True):
        ids = torch.tensor([prompt], device=model.device)
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=14)
        assert sample.ids == alone[0, len(prompt) :].tolist()


def assert_scores_are_the_plain_models(model):
    rng = random.Random(0)
    rows = [continued(p, rng.choices(range(1, 3), k=rng.choice([1, 3, 12]))) for p in PROMPTS]
    rows += [rows[0], continued(START, [])]
    ids, labels = (x.to(model.device) for x in tensors(rows))
    wanted = labels[:, 1:] != -100
    logits, targets = model(ids).logits[:, :-1][wanted], labels[:, 1:][wanted]
    plain = (logits / 0.7).log_softmax(1).gather(1, targets[:, None])[:, 0]
    found, is_likeliest, _, entropy = score_rows(model, rows, 0.7, entropy=True)
    expected = torch.distributions.Categorical(logits=logits / 0.7).entropy()
    assert entropy.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert found.tolist() == pytest.approx(plain.tolist(), abs=1e-4)
    assert is_likeliest.tolist() == (logits.argmax(1) == targets).tolist()
    weights = torch.randn(len(targets), device=model.device)
    ours, theirs = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x @ weights, [*model.parameters()])])
        for x in (found, plain)
    )
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("kind", FITTING)
def test_a_packed_model_samples_and_scores_as_it_does_alone(kind, monkeypatch):
    monkeypatch.setattr(caching, "_BLOCK", 3)
    monkeypatch.setattr(stepping, "_PREFILL_TOKENS", 16)
    monkeypatch.setattr(picking, "_CPU_PART", 5)
    monkeypatch.setattr(picking, "_KEPT_LOGITS", 500)
    model = architecture(kind, **FITTING[kind])
    assert can_pack(model)
    assert_greedy_is_generates(model)
    assert_scores_are_the_plain_models(model)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", MISFITS)
def test_any_other_model_is_as_right_and_says_why_it_is_slower_once(kind, capsys):
    packing._say_once.cache_clear()
    keys, cause = MISFITS[kind]
    assert_scores_are_the_plain_models(model := architecture(kind, **keys))
    assert_greedy_is_generates(model)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "padded path" in line]
    assert cause in line


@pytest.mark.parametrize(
    ("kind", "keys", "width"),
    [
        ("gemma3_text", {"sliding_window": 4}, 2),
        ("mixtral", {"num_local_experts": 2}, 2),
        ("gemma2", {}, 32),
        ("granite", {"logits_scaling": 2.0}, 32),
        ("cohere", {"pad_token_id": None}, 32),
    ],
)
def test_training_makes_the_full_logits_only_if_the_model_scales_or_caps_them(kind, keys, width):
    probe_logits(model := architecture(kind, **keys))
    assert_scores_are_the_plain_models(model)
    widths = []
    model.lm_head.register_forward_hook(lambda _, __, output: widths.append(output.shape[-1]))
    score_rows(model, [continued(START, START)])
    assert widths == [width]


def assert_bf16_is_near_fp32(model):
    given, device = [continued(START, START)] * 2, model.device
    gradients, model.generation_config.eos_token_id = [], []
    for is_bf16 in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            loss = score_rows(model, given).logprobs.sum()
            [sample] = decode(model, [START], Decoding(5, 1.0), [random.Random(0)])
            scored = score_rows(model, [continued(START, sample.ids)]).logprobs
        assert sample.logprobs == pytest.approx(scored.tolist(), abs=0.1)
        found = torch.autograd.grad(loss, [*model.parameters()])
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_in_bf16_the_packed_path_is_near_fp32():
    assert_bf16_is_near_fp32(architecture("llama", **GROUPED))


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=1, max_size=6))
def test_a_pack_holds_each_distinct_start_once(rows):
    pack = Pack(rows, CPU)
    [ids], [positions] = (pack.inputs()[name].tolist() for name in ("input_ids", "position_ids"))
    assert len(ids) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, places in zip(rows, pack.places, strict=True):
        assert [(positions[place], ids[place]) for place in places] == [*enumerate(row)]


@pytest.mark.parametrize(
    ("how", "warper"),
    [
        (Decoding(2, 0.6), TemperatureLogitsWarper(0.6)),
        (Decoding(2, 1.0, top_k=5), TopKLogitsWarper(5)),
        (Decoding(2, 1.0, top_p=0.8), TopPLogitsWarper(0.8)),
    ],
    ids=["temperature", "top_k", "top_p"],
)
def test_pairs_of_sampled_tokens_pass_a_chi_square_test(how, warper):
    model, count = architecture("llama", **GROUPED), 6000
    model.generation_config.eos_token_id = []
    sampled = decode(model, [START] * count, how, [*map(random.Random, range(count))])
    counts = Counter(32 * first + second for first, second in (s.ids for s in sampled))
    seen = torch.tensor([counts[pair] for pair in range(32 * 32)])
    with torch.no_grad():
        logits = model(torch.tensor([[*START, first] for first in range(32)])).logits.double()

    def p_value(warp):
        firsts, seconds = (warp(None, logits[:, at]).softmax(1) for at in (-2, -1))
        expected = count * (firsts[0][:, None] * seconds).flatten()
        common, rare = expected >= 5, (expected < 5) & (expected > 0)
        cells = [
            [*x[common].tolist(), *[x[rare].sum().item()][: rare.any()]] for x in (seen, expected)
        ]
        return chisquare(*cells).pvalue if not seen[expected == 0].any() else 0

    assert p_value(warper) > 0.01
    assert p_value(lambda _, plain: plain) < 1e-6
