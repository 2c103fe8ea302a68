"""An export is the model that was trained, by the judgement of plain transformers."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from refine_core import InputError, RefineError
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from tests.helpers import exchange, lines, refine, sets, template
from tests.templates import TEMPLATES, UNTRAINABLE, model_folder
from tests.training.test_resume import stop_after
from tests.training.tools import GENERAL_TEXT, architecture, grpo, ppo, sft, weights

SLOW = [pytest.mark.real, pytest.mark.exhaustive]
QUICK = {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-2}
PLAIN = [exchange(f"Say {i}.", "Yes.", i) for i in range(20)]
REASONED = [exchange(f"Say {i}.", "<think>\nHm.\n</think>\n\nYes.", i) for i in range(20)]
UNUSED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "length_penalty": 2, "output_scores": True}
YES = {"content": "Yes."}
WITH_REASONING = {
    "channels": YES | {"thinking": "Hm."},
    "brackets": YES | {"reasoning_content": "Hm."},
    "parts": {
        "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    },
    "opened brackets": YES | {"reasoning": "Hm."},
    "tight think": YES | {"reasoning_content": "Hm."},
}


@torch.no_grad()
def own_loss(stage, reply=YES, kind="causal"):
    """The export's loss on the rows that were held out, with no code of ours."""
    tokenizer, losses = AutoTokenizer.from_pretrained(stage / "model"), []
    loader = AutoModelForCausalLM if kind == "causal" else AutoModelForSeq2SeqLM
    encode = partial(tokenizer.encode, add_special_tokens=False)
    model = loader.from_pretrained(stage / "model")
    for sample in lines(stage / "samples.jsonl")[-2:]:
        asked = [{"role": "user", "content": sample["question"]}]
        if kind == "causal":
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
            turns = [*asked, {"role": "assistant"} | reply]
            ids = encode(tokenizer.apply_chat_template(turns, tokenize=False).rstrip())
            assert ids[: len(prompt)] == prompt
            assert ids[-1] in model.generation_config.eos_token_id
            labels = [-100] * len(prompt) + ids[len(prompt) :]
        else:
            texts = (sample["question"], reply["content"])
            ids, labels = (encode(text + tokenizer.eos_token) for text in texts)
        losses.append(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item())
    return sum(losses) / len(losses)


def assert_exported(folder, base, rows=PLAIN, reply=YES, kind="causal", job=None, **settings):
    summary = sft(folder, rows, {"model": base} | (job or {}), **QUICK | settings)
    assert own_loss(folder / "sft", reply, kind) == pytest.approx(summary["eval_loss"], abs=1e-3)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_trained_as_its_template_writes_it(tmp_path, name):
    assert_exported(tmp_path, model_folder(tmp_path / "base", TEMPLATES[name]))


@pytest.mark.parametrize("name", WITH_REASONING)
def test_reasoning_is_trained_as_its_template_writes_it(tmp_path, name):
    base = model_folder(tmp_path / "base", TEMPLATES[name])
    assert_exported(tmp_path, base, REASONED, WITH_REASONING[name])


def test_a_model_that_has_learnt_channels_is_read_as_reasoning_and_answer(tmp_path):
    job = {"model": model_folder(tmp_path / "base", TEMPLATES["channels"])}
    sft(tmp_path, REASONED, job, learning_rate=5e-3, batch_size=4, max_steps=50)
    assert own_loss(tmp_path / "sft", WITH_REASONING["channels"]) < 0.5
    assert lines(tmp_path / "sft/samples.jsonl")[-1]["response"] == "<think>Hm.</think>\n\nYes."


@pytest.mark.parametrize("name", UNTRAINABLE)
def test_a_template_that_cannot_be_learnt_is_refused_before_training(tmp_path, name):
    with pytest.raises(InputError, match=r"chat_template: .* chat_template to `chatml`"):
        sft(tmp_path, PLAIN, {"model": model_folder(tmp_path / "base", UNTRAINABLE[name])})
    assert not (tmp_path / "sft/metrics.jsonl").exists()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "tied", "targets"),
    [
        ("causal", True, ["embed_tokens"]),
        ("causal", True, ["lm_head"]),
        ("causal", True, "all-linear"),
        ("causal", False, ["embed_tokens", "q_proj"]),
        ("seq2seq", True, ["lm_head", "q"]),
    ],
    ids=str,
)
def test_adapters_are_exported_as_they_were_trained(tmp_path, kind, tied, targets):
    base = model_folder(tmp_path / "base", kind=kind, tied=tied)
    assert_exported(tmp_path, base, kind=kind, lora={"target_modules": targets})
    if kind == "causal":
        config = json.loads((tmp_path / "sft/model/config.json").read_text())
        assert config["tie_word_embeddings"] == (targets == "all-linear")


@pytest.mark.parametrize(
    ("train", "targets"),
    [
        (grpo, ["embed_tokens"]),
        (grpo, ["lm_head"]),
        (ppo, ["embed_tokens", "lm_head"]),
        pytest.param(ppo, ["lm_head"], marks=SLOW),
        pytest.param(ppo, ["embed_tokens"], marks=SLOW),
    ],
)
def test_rl_changes_only_the_tied_layers_that_have_an_adapter(tmp_path, train, targets):
    base = model_folder(tmp_path / "base", tied=True)
    how = QUICK | {"batch_size": 8, "max_completion_length": 24}
    train(tmp_path, job={"model": base}, lora={"target_modules": targets}, **how)
    before = AutoModelForCausalLM.from_pretrained(base).lm_head.weight
    after = AutoModelForCausalLM.from_pretrained(tmp_path / train.__name__ / "model")
    layers = {"embed_tokens": after.model.embed_tokens, "lm_head": after.lm_head}
    assert [name for name, x in layers.items() if not torch.equal(x.weight, before)] == targets


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "form", "stages"),
    [
        ("refine", "channels", ["warmup", "sft", "grpo"]),
        ("hindsight", "no end token", ["hindsight"]),
        ("crystal", "brackets", ["imitation", "ppo"]),
        ("refiner", "brackets", ["warmup", "critic", "loop"]),
    ],
)
def test_each_method_exports_a_flawed_model_with_tied_adapters(tmp_path, method, form, stages):
    flaws = UNUSED | {"tied": True, "beyond": {"pad_token": "<new>"}}
    keys = [f"model={model_folder(tmp_path / 'base', TEMPLATES[form], **flaws)}"]
    keys += [f"{stage}.lora={{target_modules: [embed_tokens, q_proj]}}" for stage in stages]
    keys += [GENERAL_TEXT] * (method == "hindsight")
    refine("run", f"jobs/smoke/{method}.yaml", "--output", tmp_path / "run", *sets(*keys))
    for stage in stages:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / stage / "model")
        assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_adapters_on_tied_embeddings_resume(tmp_path, monkeypatch, capsys):
    job = {"model": model_folder(tmp_path / "base", tied=True), "checkpoint": {"every_steps": 1}}
    how = QUICK | {"job": job, "lora": {"target_modules": ["embed_tokens"]}}
    sft(tmp_path / "whole", **how)
    stop_after(monkeypatch, 2, sft, tmp_path / "broken", **how)
    sft(tmp_path / "broken", **how)
    assert "resuming after step 1" in capsys.readouterr().err
    assert torch.equal(weights(tmp_path / "broken/sft"), weights(tmp_path / "whole/sft"))


@pytest.mark.parametrize(
    ("train", "kind", "layer", "cause"),
    [
        (sft, "seq2seq", "embed_tokens", "encoder and decoder must share"),
        (ppo, "seq2seq", "shared", "encoder and decoder must share"),
    ],
)
def test_an_adapter_that_cannot_be_trained_is_refused(tmp_path, train, kind, layer, cause):
    with pytest.raises(InputError, match=rf"lora\.target_modules: '{layer}' .*{cause}"):
        train(tmp_path, job={"model": f"tiny:{kind}"}, lora={"target_modules": [layer]})


def test_vllm_is_never_sent_one_adapter_for_two_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSpec, "on_vllm", True)
    job = {"model": model_folder(tmp_path / "base", tied=True)}
    with pytest.raises(InputError, match="vLLM would apply its adapter to both"):
        ppo(tmp_path, job=job, lora={"target_modules": ["embed_tokens"]})


def test_generation_settings_that_transformers_would_not_save_are_kept(tmp_path):
    base = model_folder(tmp_path / "base", **UNUSED)
    assert_exported(tmp_path, base, job={"checkpoint": {"every_steps": 1}})
    exported = GenerationConfig.from_pretrained(tmp_path / "sft/model")
    assert {key: getattr(exported, key) for key in UNUSED} == UNUSED
    assert not exported.do_sample


@pytest.mark.parametrize("token", ["pad_token", "bos_token", "mask_token"])
def test_an_unused_token_beyond_the_embeddings_does_no_harm(tmp_path, token):
    assert_exported(tmp_path, model_folder(tmp_path / "base", beyond={token: "<new>"}))


@pytest.mark.parametrize("train", [pytest.param(grpo, marks=SLOW), ppo])
def test_rl_exports_a_model_with_all_of_these_flaws(tmp_path, train):
    flaws = UNUSED | {"beyond": {"pad_token": "<new>"}, "eos_token_id": [257, 9999]}
    job = {"model": model_folder(tmp_path / "base", TEMPLATES["channels"], **flaws)}
    train(tmp_path, job=job, max_steps=1, **{"min_completion_length": 2} if train is ppo else {})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / train.__name__ / "model")
    assert max(model.config.pad_token_id, *model.generation_config.eos_token_id) < 264


@pytest.mark.parametrize(
    ("token", "rows"), [("eos_token", PLAIN), ("mask_token", [*PLAIN, exchange("Say.", "<new>")])]
)
def test_a_needed_token_beyond_the_embeddings_is_refused(tmp_path, token, rows):
    with pytest.raises(InputError, match=r"'<new>' as token 258.*resize_token_embeddings"):
        sft(tmp_path, rows, {"model": model_folder(tmp_path / "base", beyond={token: "<new>"})})


def _merge_into_both(monkeypatch):
    monkeypatch.setattr("refine_core.models.lora._tied_layers", lambda model: [])


def _lose_a_weight(monkeypatch):
    save = PreTrainedModel.save_pretrained

    def lossy(model, folder):
        save(model, folder, state_dict=dict([*model.state_dict().items()][:3]))

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", lossy)


def _save_another_template(monkeypatch):
    other, save = tiny.tokenizer(TEMPLATES["spaces"]), PreTrainedTokenizerFast.save_pretrained
    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", lambda _, to: save(other, to))


@pytest.mark.filterwarnings("ignore:.*tied")
@pytest.mark.parametrize(
    ("spoil", "precision", "cause"),
    [
        (_merge_into_both, "fp32", "has a loss of"),
        (_merge_into_both, "bf16", "has a loss of"),
        (_save_another_template, "fp32", "has a loss of"),
        (_lose_a_weight, "fp32", "does not load"),
    ],
)
def test_a_wrong_export_is_not_kept_and_costs_no_checkpoint(
    tmp_path, monkeypatch, capsys, spoil, precision, cause
):
    job = {"model": model_folder(tmp_path / "base", tied=True), "precision": precision}
    job |= {"checkpoint": {"every_steps": 1}}
    how = QUICK | {"job": job, "lora": {"target_modules": ["embed_tokens"]}, "eval_size": 0}
    with monkeypatch.context() as patch, pytest.raises(RefineError, match=cause) as failure:
        spoil(patch)
        sft(tmp_path, **how)
    assert failure.value.exit_code == 1
    assert not [*(tmp_path / "sft").glob("*/model.safetensors")]
    sft(tmp_path, **how)
    assert "resuming after step 1" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [{}, pytest.param(None, marks=SLOW)], ids=["lora", "full"])
@pytest.mark.parametrize(
    "kind",
    [
        "gemma",
        *(
            pytest.param(kind, marks=SLOW)
            for kind in ("gemma2", "gemma3_text", "gpt2", "gpt_oss", "mixtral", "qwen3", "xglm")
        ),
    ],
)
def test_rounding_in_bf16_is_not_taken_for_a_wrong_export(tmp_path, kind, lora):
    ends = {"pad_token_id": 257, "bos_token_id": 257, "eos_token_id": 257}
    architecture(kind, vocab_size=258, **ends).bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    job = {"model": str(tmp_path / "base"), "precision": "bf16"}
    summary = sft(tmp_path, PLAIN, job, lora=lora, **QUICK)
    assert own_loss(tmp_path / "sft") == pytest.approx(summary["eval_loss"], rel=0.05)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_training_in_bf16_evaluates_what_it_exports(tmp_path, lora):
    (model := tiny.causal()).lm_head.weight.data *= 15  # Sharp logits show the rounding.
    model.bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    job = {"model": str(tmp_path / "base"), "precision": "bf16"}
    summary = sft(tmp_path, PLAIN, job, lora=lora, **QUICK | {"eval_steps": 1})
    assert own_loss(tmp_path / "sft") == pytest.approx(summary["eval_loss"], abs=2e-5)


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen3", "Yes."), ("qwen3", "<think>Hm.</think>Yes."), ("qwen3_5_think", " Yes.\n")],
)
def test_a_think_block_and_spaces_are_trained_as_the_template_writes_them(tmp_path, name, text):
    base = model_folder(tmp_path / "base", Path(template(name)).read_text())
    rows = [exchange(f"Say {i}.", text, i) for i in range(20)]
    assert_exported(tmp_path, base, rows, {"content": text})
