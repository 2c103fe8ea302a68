"""Training a reward model, and the scores that its export gives."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from refine_core.errors import InputError, RefineError
from refine_core.models import lora, tiny
from refine_core.models.classifier import load_classifier, scores_of
from refine_core.models.loading import ModelSpec
from refine_core.models.reward_model import RewardModel
from tests.helpers import call, jsonl, lines, sets
from tests.training import test_rewards
from tests.training.parity import Case, base_model
from tests.training.reward_parity import RANKED, gaps, reward_model
from tests.training.test_dpo import pair
from tests.training.test_resume import JOB, history, stop_after
from tests.training.tools import on_each_step, weights

ENDS_IN_PAD = "{% for m in messages %}{{ m['role'] + ': ' + m['content'] }}<|im_end|>{% endfor %}"
ENDS_IN_PAD += "{% if add_generation_prompt %}assistant: {% endif %}"


@pytest.mark.real
@pytest.mark.parametrize(
    "case",
    [Case("llama", "rm"), Case("gpt2", "rm", "lora checkpointed"), Case("gemma2", "rm")],
    ids=str,
)
def test_loss_metrics_and_gradients_are_trls(tmp_path, case):
    print(found := gaps(tmp_path, case))
    assert all(gap < 1e-5 for gap in found)


@pytest.mark.parametrize(
    ("kind", "template", "adapters"),
    [("llama", tiny.CHATML, None), ("llama", ENDS_IN_PAD, {"r": 4}), ("gemma2", ENDS_IN_PAD, None)],
    ids=["newline", "pad-lora", "pad-padded"],
)
def test_the_export_gives_the_scores_of_training_in_any_batch(tmp_path, kind, template, adapters):
    (tmp_path / "own.jinja").write_text(template)
    job = {"model": base_model(tmp_path / "base", kind), "chat_template": f"{tmp_path}/own.jinja"}
    reward_model(tmp_path, job=job, lora=adapters)
    folder, sample = (
        tmp_path / "reward_model/model",
        lines(tmp_path / "reward_model/samples.jsonl")[0],
    )
    prompt, answers = [{"role": "user", "content": sample["question"]}], ["chosen", "rejected"]
    trained = pytest.approx([sample[f"{side}_score"] for side in answers], abs=1e-5)
    assert abs(sample["chosen_score"] - sample["rejected_score"]) > 1e-3
    texts = [*map(sample.get, answers), "", "x" * 300, sample["chosen"] + "<|im_end|>"]
    scores = RewardModel(ModelSpec(str(folder), precision="fp32")).score([prompt] * 5, texts)
    assert scores[:2] == trained
    plain = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for text, score in zip(texts, scores, strict=True):
        turns = [*prompt, {"role": "assistant", "content": text}]
        alone = plain(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits
        assert alone.item() == pytest.approx(score, abs=1e-5)


def test_a_pass_reads_each_prompt_and_answer_once():
    model, read = load_classifier(ModelSpec("tiny:causal"), torch.float32, False, 0), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel()))
    rows = [{"input_ids": [1] * 50 + [token] * 3} for token in (2, 2, 3, 3, 4, 4)]
    assert len({*scores_of(model, rows).tolist()}) == 3
    assert read == [50 + 3 * 3]


@pytest.mark.parametrize("adapters", [None, {"r": 4}], ids=["full", "lora"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, capsys, adapters):
    how = {"job": JOB | {"precision": "bf16"}, "max_steps": 6, "eval_steps": 3, "lora": adapters}
    reward_model(tmp_path / "whole", **how)
    stop_after(monkeypatch, 5, reward_model, tmp_path / "broken", **how)
    reward_model(tmp_path / "broken", **how)
    assert "resuming after step 4" in capsys.readouterr().err
    whole, broken = tmp_path / "whole/reward_model", tmp_path / "broken/reward_model"
    assert history(broken) == history(whole)
    assert torch.equal(weights(broken), weights(whole))


def test_a_new_head_follows_from_the_seed_and_a_stored_one_is_kept(tmp_path):
    def head(name, seed):
        torch.seed()
        return load_classifier(ModelSpec(name), torch.float32, False, seed).score.weight

    assert torch.equal(head("tiny:causal", 1), head("tiny:causal", 1))
    assert not torch.equal(head("tiny:causal", 1), head("tiny:causal", 2))
    stored = test_rewards.reward_model(tmp_path)
    assert torch.equal(head(str(tmp_path), 1), stored.score.weight)


def test_with_lora_the_head_is_trained_in_fp32_beside_a_frozen_model_in_bf16(tmp_path):
    tiny.causal().bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    kinds = {}

    def look(_, setup):
        kinds.update({n: w.dtype for n, w in setup.model.named_parameters() if w.requires_grad})

    with on_each_step(look):
        reward_model(tmp_path, job={"model": str(base), "precision": "bf16"}, lora={})
    assert {*kinds.values()} == {torch.float32}
    before = load_classifier(ModelSpec(str(base)), torch.float32, False, 0)
    after = load_classifier(ModelSpec(f"{tmp_path}/reward_model/model"), torch.float32, False)
    assert 0 < (after.score.weight - before.score.weight).abs().max() < 0.04  # Three steps' worth.


def test_pairs_that_are_too_long_are_counted_and_held_out_prompts_are_not_trained(tmp_path, capsys):
    long = replace(RANKED[1].answers[0], text="x" * 200)
    rows = [replace(RANKED[1], answers=(long, *RANKED[1].answers[1:])), *RANKED[2:]]
    done = reward_model(tmp_path, rows, max_length=199, eval_samples=9)
    assert "2 dropped too long" in capsys.readouterr().err
    held = lines(tmp_path / "reward_model/samples.jsonl")
    assert (done["dropped_too_long"], done["held_out"], done["prompts"]) == (2, 1, 10)
    assert done["pairs"] == sum(len(row.pairs) for row in rows) - 2 - len(held)
    leads = [each["chosen_score"] - each["rejected_score"] for each in held]
    assert done["eval_margin"] == pytest.approx(sum(leads) / len(leads), abs=1e-6)
    with pytest.raises(InputError, match=r"every pair is too long.*reward_model.max_length, now 9"):
        reward_model(tmp_path / "none", max_length=9)


def test_an_export_with_other_scores_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "merged", lambda model: model.unload())
    with pytest.raises(RefineError, match="the export has a score of"):
        reward_model(tmp_path, lora={})
    assert not (tmp_path / "reward_model/model").exists()


def test_a_model_that_cannot_become_a_reward_model_is_refused(tmp_path):
    test_rewards.reward_model(tmp_path / "two", num_labels=2)
    BertConfig(num_hidden_layers=1).save_pretrained(tmp_path / "encoder")
    causes = {"two": "has 2 outputs, not one", "encoder": "is not a causal model"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            reward_model(tmp_path, job={"model": str(tmp_path / name)})
    with pytest.raises(InputError, match="is not a causal model"):
        reward_model(tmp_path, job={"model": "tiny:seq2seq"})


def test_pairs_that_the_template_makes_alike_are_counted_or_refused(tmp_path):
    strips = ENDS_IN_PAD.replace("m['content']", "m['content'].split('</think>')[-1]")
    (template := tmp_path / "own.jinja").write_text(strips)
    texts = [
        (f"Q{n}", "<think>sound</think>4", f"<think>wild</think>{4 + n // 2}") for n in range(3)
    ]
    rows, job = [pair(*each) for each in texts], {"chat_template": str(template)}
    with pytest.raises(
        InputError, match="removes the reasoning, which makes the two sides of every"
    ):
        reward_model(tmp_path, rows[:2], job)
    found = reward_model(tmp_path, rows, job, max_steps=1, eval_size=0)
    assert (found["pairs"], found["dropped_same_tokens"], found["reasoning_removed"]) == (1, 2, 6)
    named = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts]
    keys = sets(f"data.train={jsonl(tmp_path / 'a.jsonl', named)}", f"chat_template={template}")
    said = call("check", "jobs/smoke/reward_model.yaml", "--output", tmp_path / "run", *keys).stderr
    assert "removes the reasoning of 6 answers checked" in said
    assert "2 pairs checked are left out" in said
