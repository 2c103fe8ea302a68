"""Encoder-decoder models, against what transformers itself computes."""

import random

import pytest
import torch
from transformers import BartConfig, BartForConditionalGeneration

from refine_core import InputError
from refine_core.generation.decoding import Decoding, _draw, decode
from refine_core.generation.loading import load_chat
from refine_core.models import tiny
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.logprobs import label_logprobs
from tests.training.tools import ending_often

SOURCES = [[3, 4, 257], [9] * 20 + [257], [3, 4, 257], [8, 257, 1, 257]]


@pytest.fixture(params=["t5", "bart"])
def model(request, tmp_path):
    """BART's positions are absolute, and T5's relative."""
    folder = ending_often(tmp_path, "seq2seq")
    if request.param == "bart":
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
        torch.manual_seed(0)
        bart = BartForConditionalGeneration(BartConfig(vocab_size=258, eos_token_id=257, **sizes))
        bart.generation_config.eos_token_id = list(range(220, 258))
        bart.save_pretrained(folder)
    return load_model(spec := ModelSpec(folder, precision="fp32"), load_chat(spec))


def reference(model, source, reply):
    logits = model(torch.tensor([source]), labels=torch.tensor([reply])).logits[0]
    return logits.log_softmax(1)[range(len(reply)), reply].tolist()


def test_sampled_and_scored_probabilities_are_the_models_own(model):
    begun = [[], [], [5, 6], [7]]
    prompts = [source + ids for source, ids in zip(SOURCES, begun, strict=True)] + SOURCES
    done = decode(model, prompts, Decoding(12, 1.0), [random.Random(i) for i in range(8)])
    assert len({len(sample.ids) for sample in done}) > 1
    replies = [ids + sample.ids for ids, sample in zip(begun + [[]] * 4, done, strict=True)]
    pairs = list(zip(SOURCES * 2, replies, strict=True))
    scored = label_logprobs(model, [continued(*pair) for pair in pairs])
    for pair, sample, own in zip(pairs, done, scored, strict=True):
        assert own == pytest.approx(expected := reference(model, *pair), abs=1e-4)
        assert sample.logprobs == pytest.approx(expected[-len(sample.ids) :], abs=1e-4)


def test_no_completion_ends_before_its_minimum(model):
    def shortest(least):
        rngs = [random.Random(i) for i in range(40)]
        done = decode(model, SOURCES * 10, Decoding(12, 5.0, min_tokens=least), rngs)
        return min(len(sample.content) for sample in done)

    assert (shortest(0), shortest(3)) == (0, 3)


@pytest.mark.parametrize("spread", [0.1, 8])
def test_a_nucleus_is_the_same_whether_or_not_it_is_among_the_likeliest_few(spread):
    logits = spread * torch.randn(50, 2000, generator=torch.Generator().manual_seed(0))
    points = [i / 50 for i in range(50)]
    short, whole = (_draw(logits, Decoding(1, 1, 0.5, top_k), points) for top_k in (0, 2000))
    assert torch.equal(short[0], whole[0])
    assert torch.allclose(short[1], whole[1], atol=1e-4)


def test_each_reply_of_a_conversation_is_a_sequence_of_its_own():
    chat = load_chat(ModelSpec("tiny:seq2seq"))
    roles = ("user", "assistant") * 2
    turns = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    end = tiny.tokenizer().eos_token
    expected = [(f"a{end}", f"b{end}"), (f"a\n\nb\n\nc{end}", f"d{end}")]
    assert chat.labelled(turns) == [continued(*map(chat.encode, pair)) for pair in expected]


def test_vllm_is_refused_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr("refine_core.models.names.has_vllm", lambda: True)
    with pytest.raises(InputError, match=r"encoder-decoder model\. Set engine to transformers"):
        assert ModelSpec(ending_often(tmp_path, "seq2seq"), engine="vllm").on_vllm
