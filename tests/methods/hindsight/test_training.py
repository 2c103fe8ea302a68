import pytest
import torch
from transformers import AutoTokenizer

from refine_core.models import forgetting, tiny
from tests.helpers import lines
from tests.methods.hindsight.tools import chat, general_text, train
from tests.training.test_resume import JOB, history, stop_after
from tests.training.tools import weights


def logged(folder):
    return lines(folder / "hindsight/metrics.jsonl")


def test_the_general_texts_loss_is_added_with_its_weight(tmp_path):
    text = general_text(tmp_path, batch_size=2)
    train(tmp_path / "with", general_text=text, max_masking=0)
    train(tmp_path / "without", general_text=text | {"weight": 0}, max_masking=0)
    first, alone = logged(tmp_path / "with")[0], logged(tmp_path / "without")[0]
    assert first["loss"] == pytest.approx(first["loss/feedback"] + 1.5 * first["loss/general_text"])
    assert first["loss/feedback"] == pytest.approx(alone["loss"], rel=1e-5)
    assert "loss/general_text" not in alone


def test_training_is_masked_and_evaluation_never_is(tmp_path):
    """So small a rate leaves the weights as they are."""
    for name, ratio in (("plain", 0), ("masked", 0.9)):
        train(tmp_path / name, min_masking=ratio, max_masking=ratio, learning_rate=1e-30)
    plain, masked = logged(tmp_path / "plain")[-1], logged(tmp_path / "masked")[-1]
    assert masked["loss"] != pytest.approx(plain["loss"], rel=1e-4)
    assert masked["eval_loss"] == plain["eval_loss"]


def test_chains_and_passages_each_draw_a_ratio(tmp_path, monkeypatch):
    ratios, visible = [], forgetting.visible
    monkeypatch.setattr(forgetting, "visible", lambda u, x: ratios.append(x) or visible(u, x))
    train(tmp_path, min_masking=0.1, max_masking=0.2, general_text=general_text(tmp_path))
    assert len(set(ratios)) == 2 * (4 + 4)
    assert 0.1 <= min(ratios) < 0.13 < 0.17 < max(ratios) <= 0.2


def test_the_size_of_a_pass_and_checkpointing_change_no_gradient(tmp_path):
    keys = {"min_masking": 0.3, "max_masking": 0.5, "general_text": general_text(tmp_path)}
    train(tmp_path / "a", per_device_train_batch_size=4, **keys)
    train(tmp_path / "b", per_device_train_batch_size=1, gradient_checkpointing=True, **keys)
    a, b = ([(x["loss"], x["grad_norm"]) for x in logged(tmp_path / n)] for n in "ab")
    assert torch.allclose(torch.tensor(a), torch.tensor(b), rtol=1e-4)


@pytest.mark.parametrize("more", [{}, {"lora": {}, "objective": "unlikelihood"}])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, capsys, more):
    keys = {"keys": JOB, "max_steps": 10, "general_text": general_text(tmp_path), **more}
    train(tmp_path / "whole", **keys)
    stop_after(monkeypatch, 9, train, tmp_path / "broken", **keys)
    train(tmp_path / "broken", **keys)
    whole, broken = (tmp_path / name / "hindsight" for name in ("whole", "broken"))
    assert "resuming after step 8" in capsys.readouterr().err
    assert history(broken) == history(whole)
    assert torch.equal(weights(broken), weights(whole))


@pytest.mark.parametrize(("objective", "ending"), [("chains", "\nFine:\n"), ("sft", "assistant\n")])
def test_only_a_model_that_learnt_the_marker_is_exported_with_it(tmp_path, objective, ending):
    train(tmp_path, {"feedback": {"good": "Fine:"}}, objective=objective)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hindsight/model")
    turns = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert prompt.endswith(ending)


def test_a_kernel_that_takes_no_mask_is_replaced_in_the_open(tmp_path, capsys):
    tiny.causal().save_pretrained(base := tmp_path / "base")
    chat().tokenizer.save_pretrained(base)
    config = base / "config.json"
    config.write_text(
        config.read_text().replace("{", '{"attn_implementation": "flex_attention",', 1)
    )
    train(tmp_path / "flex", {"model": str(base)})
    assert "flex_attention cannot take a mask for each query. Using sdpa" in capsys.readouterr().err
    train(tmp_path / "usual")
    assert history(tmp_path / "flex/hindsight") == history(tmp_path / "usual/hindsight")
