from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from refine_core import InputError, RefineError
from refine_core.config.training import Sft
from refine_core.models import tiny
from refine_core.models.labels import continued
from refine_core.models.logprobs import score_rows
from refine_core.training.algorithms.supervised import Supervised
from refine_core.training.memory import Machine, Shape, estimate
from tests.helpers import exchange, lines
from tests.training.tools import UNEVEN, architecture, grpo, ppo, sft, weights


def curve(folder):
    return [x for m in lines(folder / "sft/metrics.jsonl") for x in (m["loss"], m["grad_norm"])]


@pytest.mark.parametrize("lora", [None, {"r": 32}], ids=["full", "lora"])
def test_the_export_answers_and_stops_in_plain_transformers(tmp_path, lora):
    rows = [exchange(f"Say {i}.", "yes", i) for i in range(20)]
    sft(tmp_path, rows, learning_rate=5e-3, batch_size=4, max_steps=40, eval_steps=15, lora=lora)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "sft/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "sft/model")
    prompt = tokenizer.apply_chat_template(
        [rows[0].messages[0]], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=9)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "yes<|im_end|>"
    assert torch.equal(model.lm_head.weight, tiny.causal().lm_head.weight) == bool(lora)
    evaluated = {
        m["step"]: m["eval_loss"] for m in lines(tmp_path / "sft/metrics.jsonl") if "eval_loss" in m
    }
    assert list(evaluated) == [15, 30, 40]
    assert evaluated[40] < evaluated[15]
    assert [s["response"] for s in lines(tmp_path / "sft/samples.jsonl")[-2:]] == ["yes", "yes"]


def test_with_pad_equal_to_eos_only_padding_and_prompt_are_masked(tmp_path, monkeypatch):
    seen, loss = [], Supervised.loss

    def spy(self, model, rows, normalizers):
        seen.extend(labels for row in rows for _, labels in row.targets.values())
        return loss(self, model, rows, normalizers)

    monkeypatch.setattr(Supervised, "loss", spy)
    sft(tmp_path, UNEVEN[:4], batch_size=4, eval_size=0)
    tokenizer = tiny.tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    learned = {tokenizer.decode([token for token in row if token != -100]) for row in seen}
    assert learned == {f"{row.messages[1]['content']}<|im_end|>" for row in UNEVEN[:4]}


@pytest.mark.parametrize(
    "change",
    [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 2},
        {"gradient_checkpointing": True},
    ],
    ids=str,
)
def test_accumulation_and_checkpointing_keep_the_curve(tmp_path, change):
    same = {"batch_size": 8, "max_steps": 3, "learning_rate": 1e-3, "eval_size": 0}
    sft(tmp_path / "a", per_device_train_batch_size=8, **same)
    sft(tmp_path / "b", **change, **same)
    assert curve(tmp_path / "b") == pytest.approx(curve(tmp_path / "a"), rel=1e-4)


def test_dropout_is_on_in_sft_and_off_in_reinforcement_learning(tmp_path):
    def norms(train, rate):
        folder = tmp_path / f"{train.__name__}-{rate}"
        model = architecture("llama", vocab_size=258, attention_dropout=rate)
        model.save_pretrained(folder / "base")
        tiny.tokenizer().save_pretrained(folder / "base")
        more = {} if train is sft else {"reward": "mean_id"}
        train(folder, job={"model": str(folder / "base")}, max_steps=1, eval_size=0, **more)
        return lines(folder / train.__name__ / "metrics.jsonl")[0]["grad_norm"]

    same = [norms(train, 0.5) == norms(train, 0.0) > 0 for train in (sft, grpo, ppo)]
    assert same == [False, True, True]


def test_weight_decay_spares_biases_and_norms(tmp_path):
    architecture("gpt2", vocab_size=258).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    same = {"job": {"model": str(tmp_path / "base")}, "learning_rate": 1e-2, "eval_size": 0}
    for decay in (0, 1):
        sft(tmp_path / str(decay), max_steps=1, weight_decay=decay, **same)
    plain, decayed = (load_file(tmp_path / f"{n}/sft/model/model.safetensors") for n in (0, 1))
    changed = {name for name in plain if not torch.equal(plain[name], decayed[name])}
    assert changed == {name for name, weight in plain.items() if weight.ndim > 1}


def test_evaluation_leaves_training_as_it_is(tmp_path):
    same = {"batch_size": 4, "max_steps": 4, "lora": {"lora_dropout": 0.5}}
    sft(tmp_path / "a", eval_steps=1, **same)
    sft(tmp_path / "b", eval_steps=9, **same)
    assert torch.equal(weights(tmp_path / "a/sft"), weights(tmp_path / "b/sft"))


def test_rows_that_are_too_long_are_counted(tmp_path, capsys):
    rows = [exchange("q", "a"), exchange("r", "a" * 99), exchange("s" * 99, "a")]
    summary = sft(tmp_path / "a", rows, max_length=50, eval_size=0)
    assert (summary["sequences"], summary["truncated"], summary["dropped_no_label_left"]) == (
        2,
        1,
        1,
    )
    assert "raise sft.max_length" in capsys.readouterr().err
    assert sft(tmp_path / "b", rows, max_length=50, overlong="drop")["dropped_too_long"] == 2


def test_with_nothing_left_to_learn_the_run_fails_before_step_one(tmp_path):
    with pytest.raises(InputError, match=r"every row is too long.*sft\.max_length"):
        sft(tmp_path, max_length=5)
    assert not (tmp_path / "sft/metrics.jsonl").exists()


def test_divergence_is_an_error_and_exports_nothing(tmp_path):
    with pytest.raises(RefineError, match=r"Lower sft\.learning_rate"):
        sft(tmp_path, learning_rate=1e30, max_steps=5)
    assert not (tmp_path / "sft/model").exists()


def test_a_sample_that_does_not_fit_the_context_does_not_cost_the_model(tmp_path):
    ending = exchange("?" * 9000, "No.").messages
    rows = [replace(row, messages=row.messages + ending) for row in UNEVEN]
    assert sft(tmp_path, rows, max_length=64, max_steps=1)["eval_loss"] > 0
    assert lines(tmp_path / "sft/samples.jsonl") == []
    assert weights(tmp_path / "sft").isfinite().all()


def test_rows_that_share_a_held_out_prompt_are_counted(tmp_path, capsys):
    summary = sft(tmp_path, UNEVEN * 3, max_steps=1)
    assert (summary["sequences"], summary["held_out"]) == (54, 6)
    assert "4 more sequences are left out" in capsys.readouterr().err


def test_capped_logits_are_kept_in_the_models_dtype_only_and_the_estimate_counts_them():
    model, kept = architecture("gemma2", vocab_size=4096).bfloat16(), {}

    def keep(tensor):
        if tensor.shape[-1:] == (4096,) and tensor.shape[-2] > 32:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        scores = score_rows(model, [continued([1], [2] * 600)], entropy=True)
    shapes = [Shape(1, 1, 2, 32, 32, 32, 4096, changes) for changes in (False, True)]
    plain, capped = (estimate(shape, Sft(), Machine(), 1, 600).total for shape in shapes)
    assert [*kept.values()] == [len(scores.logprobs) * 4096 * 2] * 2
    assert sum(kept.values()) < capped - plain


def test_a_dense_model_with_the_config_of_a_mixture_has_no_experts_to_balance(tmp_path):
    architecture("qwen3_moe", vocab_size=258, num_experts=0).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    sft(tmp_path, job={"model": str(tmp_path / "base")}, max_steps=1)
    assert "aux_loss" not in lines(tmp_path / "sft/metrics.jsonl")[0]
