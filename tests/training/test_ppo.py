import signal
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from refine_core import InputError, StoppedError
from refine_core.models import tiny
from refine_core.stages import ppo as stage
from tests.helpers import job_of, lines
from tests.training.tools import ending_often, grpo, on_each_step, ppo, weights

KINDS = pytest.mark.parametrize("kind", ["causal", "seq2seq"])


def logged(folder, name):
    return [line[name] for line in lines(folder / "ppo/metrics.jsonl")]


@KINDS
def test_the_reward_rises_from_chance_unless_the_kl_penalty_holds_the_policy(tmp_path, kind):
    """A quarter of the tokens earn the reward."""
    settings = {"batch_size": 32, "per_device_train_batch_size": 32, "max_completion_length": 4}
    settings |= {"max_steps": 40, "num_ppo_epochs": 2}
    settings["learning_rate"] = {"causal": 3e-3, "seq2seq": 5e-4}[kind]
    found = {}
    for kl_coef in (0.001, 10):
        folder = tmp_path / str(kl_coef)
        ppo(folder, "low_bytes", {"model": f"tiny:{kind}"}, kl_coef=kl_coef, **settings)
        rewards, kl = logged(folder, "reward"), fmean(logged(folder, "kl")[-5:])
        found[kl_coef] = first, last, kl = rewards[0], fmean(rewards[-5:]), kl
        print(f"{kind}, kl_coef {kl_coef}: reward {first:.3f} to {last:.3f}, KL {kl:.3f}")
    assert found[0.001][0] < 0.35 < 0.8 < found[0.001][1]
    assert found[10][1] < 0.35
    assert abs(found[10][2]) < 0.1 < 0.7 < found[0.001][2]


@KINDS
@pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])
def test_sampler_trainer_and_reference_agree_on_one_distribution(tmp_path, monkeypatch, kind, lora):
    loaded, load = [], stage.load_model
    monkeypatch.setattr(stage, "load_model", lambda *given: loaded.append(1) or load(*given))
    settings = {"temperature": 0.7, "min_completion_length": 3, "num_ppo_epochs": 1, "lora": lora}
    settings |= {"learning_rate": 1e-2, "max_steps": 4, "max_completion_length": 16}
    ppo(tmp_path, "low_bytes", {"model": ending_often(tmp_path / "base", kind)}, **settings)
    assert max(logged(tmp_path, "approx_kl")) < 1e-7
    first, *_, last = logged(tmp_path, "kl")
    assert abs(first) < 1e-5 < 1e-3 < abs(last)
    assert 4 < min(logged(tmp_path, "completions/mean_length")) < 16
    assert len(loaded) == (0 if lora else 1)
    auto = AutoModelForCausalLM if kind == "causal" else AutoModelForSeq2SeqLM
    _, found = auto.from_pretrained(tmp_path / "ppo/model", output_loading_info=True)
    assert not any(found.values())


def test_before_the_updates_each_model_encodes_a_prompt_once(tmp_path, monkeypatch):
    read, build = [], tiny.seq2seq

    def watched():
        def count(_, __, inputs):
            read.append((torch.is_grad_enabled(), len(inputs["input_ids"])))

        (model := build()).encoder.register_forward_pre_hook(count, with_kwargs=True)
        return model

    monkeypatch.setattr(tiny, "seq2seq", watched)
    settings = {"max_steps": 1, "eval_size": 0, "per_device_train_batch_size": 8}
    ppo(tmp_path, job={"model": "tiny:seq2seq"}, **settings)
    assert read[:-1] == [(False, 8)] * 2 + [(True, 8)] * 4  # The last is the export's check.


def test_the_value_head_learns_and_its_gradient_reaches_the_shared_layers(tmp_path):
    settings = {"max_steps": 20, "learning_rate": 3e-3, "kl_coef": 0, "lam": 1, "eval_size": 0}
    settings["require_signal"] = False
    ppo(tmp_path / "with", "constant", **settings)
    ppo(tmp_path / "without", "constant", vf_coef=0, **settings)
    losses = logged(tmp_path / "with", "loss/value")
    assert sorted(losses[-5:])[2] < 0.1 * losses[0]  # Single steps spike.
    assert logged(tmp_path / "without", "grad_norm") == [0] * 20
    assert not torch.equal(weights(tmp_path / "with/ppo"), weights(tmp_path / "without/ppo"))


def test_a_step_is_a_batch_of_completions_whatever_its_updates(tmp_path):
    job = {"checkpoint": {"every_steps": 2}}
    settings = {
        "num_ppo_epochs": 3,
        "num_mini_batches": 2,
        "warmup_steps": 2,
        "learning_rate": 12e-4,
    }
    with on_each_step() as seen:
        assert ppo(tmp_path, job=job, max_steps=3, **settings)["steps"] == 3
    assert logged(tmp_path, "step") == [1, 2, 3]
    assert logged(tmp_path, "learning_rate")[:2] == pytest.approx([5e-4, 11e-4])
    state = seen[0].backend.optimizer.state
    assert {int(each["step"]) for each in state.values()} == {18}


def test_sigterm_among_a_steps_updates_saves_the_whole_step(tmp_path):
    settings = {"max_steps": 4, "learning_rate": 3e-3, "lora": {}, "normalization_samples": 8}
    whole = ppo(tmp_path / "whole", "low_bytes", **settings)

    def stop_in_first_update(step, setup):
        if step == 1:
            setup.backend.optimizer.register_step_post_hook(
                lambda *_: signal.raise_signal(signal.SIGTERM)
            )

    with on_each_step(stop_in_first_update) as seen, pytest.raises(StoppedError):
        ppo(tmp_path / "broken", "low_bytes", **settings)
    assert (tmp_path / "broken/ppo/checkpoints/step-2/manifest.json").exists()
    assert seen[0].model.value_head.weight.abs().max() > 0
    assert ppo(tmp_path / "broken", "low_bytes", **settings) == whole
    assert whole["reward_gain"] != 1
    assert torch.equal(weights(tmp_path / "broken/ppo"), weights(tmp_path / "whole/ppo"))


def test_unscored_completions_teach_nothing(tmp_path, capsys):
    ppo(tmp_path, "from_step_3", max_steps=3, learning_rate=1e-2, normalization_samples=4)
    assert (logged(tmp_path, "unscored"), logged(tmp_path, "grad_norm")[:2]) == ([1, 1, 0], [0, 0])
    assert "ppo: 8 completions are unscored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_mini_batches": 5}, "does not split into num_mini_batches=5.*such as 35"),
        ({"num_mini_batches": 4, "per_device_train_batch_size": 16}, "num_mini_batches=8"),
        ({"min_completion_length": 512}, "no room for the end token"),
        ({"top_p": 0.8}, "biases the gradient"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        job_of("ppo", ppo=keys)


def test_ranks_must_share_each_mini_batch():
    with pytest.raises(InputError, match=r"4 ranks in 16 mini-batches.*such as 64"):
        job_of("ppo", ppo={"num_mini_batches": 16}).ppo.micro_batch(4, "ppo")


def test_grpo_points_an_encoder_decoder_model_to_ppo(tmp_path):
    with pytest.raises(InputError, match="`method: ppo`"):
        grpo(tmp_path, job={"model": "tiny:seq2seq"})
