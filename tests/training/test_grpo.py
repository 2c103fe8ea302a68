import os
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from refine_core.training.overrides import starting_vllm
from trl.trainer.utils import ensure_master_addr_port

from refine_core.data.records import Problem
from refine_core.generation.decoding import Sampled
from refine_core.generation.local import LocalGenerator
from refine_core.methods.refine.reward import TraceReward
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import WeightedRewards
from refine_core.stages.grpo import build_trainer
from refine_core.training.setup import Setup
from tests.helpers import POWER_TOWER, lines, problems, trace
from tests.training.tools import grpo, grpo_context, weights


def logged(folder, name):
    return [line[name] for line in lines(folder / "grpo/metrics.jsonl")]


def trainer_for(folder, rows, reward=None, **settings):
    context = grpo_context(folder, **settings)
    job, spec = context.job, ModelSpec.of(context.job, context.job.model)
    reward = reward or WeightedRewards(job.grpo.rewards)
    return build_trainer(Setup(context, spec, job.grpo), rows, reward, job.grpo)[0]


def one_batch(trainer, size):
    trainer.model.train()
    return trainer._generate_and_score_completions([{"prompt": "0"} for _ in range(size)])


def script_replies(monkeypatch, texts):
    def sample(self, prompts, sampling, numbers):
        ids = [[*self.chat.encode(text), self.chat.end_of_turn] for text in texts]
        return [Sampled(row, [0.0] * len(row), ended=True) for row in ids]

    monkeypatch.setattr(LocalGenerator, "sample", sample)


def test_the_reward_rises_and_falls_when_its_sign_is_flipped(tmp_path):
    shares = {}
    for weight in (1, -1):
        folder = tmp_path / str(weight)
        settings = {"batch_size": 32, "per_device_train_batch_size": 32, "num_generations": 8}
        grpo(folder, weight=weight, learning_rate=5e-3, max_steps=40, **settings)
        share = logged(folder, "rewards/digits/mean")
        shares[weight] = (fmean(share[:3]), fmean(share[-10:]))
        assert logged(folder, "reward") == pytest.approx([weight * s for s in share])
    print("Share of digits, at the start and at the end:", shares)
    assert shares[1][0] < 0.1 < 0.8 < shares[1][1]
    assert shares[-1][1] < shares[-1][0] / 2


def test_the_advantages_of_the_methods_test_group(tmp_path, monkeypatch):
    texts = [trace(), trace(final_answer=r"\boxed{5}"), trace(self_assessment="Fine."), "no idea"]
    script_replies(monkeypatch, texts)
    trainer = trainer_for(tmp_path, [Problem(0, "q", "4")], TraceReward("upstream", True))
    advantages = one_batch(trainer, 4)["advantages"].tolist()
    assert advantages == pytest.approx([1.0315, 0.0442, 0.2849, -1.3606], abs=1e-4)


@pytest.mark.parametrize("reward", [TraceReward("strict", True), None], ids=["refine", "plain"])
def test_an_unscored_answer_has_no_advantage_and_stays_out_of_the_mean(
    tmp_path, monkeypatch, reward
):
    answers = ["4", "5", POWER_TOWER, POWER_TOWER]
    script_replies(monkeypatch, [trace(final_answer=f"\\boxed{{{a}}}") for a in answers])
    trainer = trainer_for(
        tmp_path, [Problem(0, "q", "4")], reward, rewards=["think_format", "accuracy"]
    )
    advantages = one_batch(trainer, 4)["advantages"].tolist()
    assert advantages == pytest.approx([0.7071, -0.7071, 0, 0], abs=1e-3)
    assert trainer._metrics["train"]["unscored"] == [0.5]


def test_tied_and_cut_off_completions_are_logged_and_warned_of(tmp_path, capsys):
    grpo(tmp_path, reward="constant", max_steps=6, max_completion_length=2, learning_rate=0.1)
    assert logged(tmp_path, "frac_reward_zero_std") == [1.0] * 6
    assert logged(tmp_path, "grad_norm") == [0.0] * 6
    assert min(logged(tmp_path, "completions/clipped_ratio")) > 0.7
    warnings = capsys.readouterr().err
    assert "nothing was learned" in warnings
    assert "cut off. Raise grpo.max_completion_length" in warnings


def test_sampler_and_trainer_agree_after_training(tmp_path):
    trainer = trainer_for(tmp_path, problems(4), temperature=0.6, learning_rate=1e-2, max_steps=3)
    trainer.train()
    batch = one_batch(trainer, 8)
    ids, mask = (
        torch.cat([batch[f"prompt_{k}"], batch[f"completion_{k}"]], 1) for k in ("ids", "mask")
    )
    length = batch["completion_ids"].shape[1]
    logps = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, length)[0]
    ratios = (logps - batch["sampling_per_token_logps"]).exp()[batch["completion_mask"].bool()]
    assert ratios.tolist() == pytest.approx([1.0] * len(ratios), abs=1e-3)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_accumulation_keeps_the_gradient(tmp_path, loss_type):
    model = tiny.causal()
    model.generation_config.eos_token_id = list(range(200, 258))  # For uneven lengths.
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    same = {
        "job": {"model": str(tmp_path / "base")},
        "max_steps": 2,
        "batch_size": 32,
        "loss_type": loss_type,
    }
    grpo(tmp_path / "a", per_device_train_batch_size=32, **same)
    grpo(tmp_path / "b", per_device_train_batch_size=2, gradient_checkpointing=True, **same)
    norms = logged(tmp_path / "a", "grad_norm")
    assert logged(tmp_path / "b", "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert max(norms) > 0


def test_lora_leaves_bf16_base_weights_as_they_were(tmp_path):
    tiny.causal().bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    job = {"model": str(tmp_path / "base"), "precision": "bf16"}
    settings = {
        "max_steps": 100,
        "batch_size": 4,
        "max_completion_length": 3,
        "learning_rate": 1e-2,
    }
    trainer = trainer_for(tmp_path, problems(4), job=job, lora={}, **settings)
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    for name, weight in trainer.model.named_parameters():
        assert torch.equal(weight, before[name]) == ("lora" not in name), name
        assert weight.dtype == (torch.float32 if "lora" in name else torch.bfloat16)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_the_kl_term_starts_at_zero_and_evaluation_is_logged(tmp_path, lora):
    grpo(
        tmp_path, beta=0.1, lora=lora, max_steps=3, eval_steps=2, learning_rate=1e-2, batch_size=16
    )
    kl = logged(tmp_path, "kl")
    assert kl[0] == pytest.approx(0, abs=1e-6)
    assert kl[2] > 1e-4
    assert ["eval_reward" in m for m in lines(tmp_path / "grpo/metrics.jsonl")] == [
        False,
        True,
        True,
    ]
    assert [sample["step"] for sample in lines(tmp_path / "grpo/samples.jsonl")] == [2, 3]
    assert weights(tmp_path / "grpo").isfinite().all()


def test_engines_that_start_together_get_ports_of_their_own():
    ports = set()
    for _ in range(3):
        with patch.dict(os.environ, clear=True), starting_vllm(ModelSpec("tiny:causal")):
            ensure_master_addr_port()
            ports.add(os.environ["MASTER_PORT"])
    assert len(ports) > 1
