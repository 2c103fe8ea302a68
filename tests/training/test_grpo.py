from statistics import fmean
from unittest.mock import patch

import pytest
import torch

from refine_core import InputError
from refine_core.config.training import Grpo
from refine_core.data.records import Problem
from refine_core.generation.decoding import Sampled
from refine_core.generation.local import LocalGenerator
from refine_core.methods.refine.reward import TraceReward
from refine_core.models import tiny
from refine_core.models.logprobs import score_rows
from refine_core.rollouts.collector import RolloutCollector
from refine_core.rollouts.rewards import Scores
from refine_core.training.algorithms.grpo import leave_one_out_advantages
from refine_core.training.sources import grpo as source
from tests.helpers import POWER_TOWER, lines, trace
from tests.training.test_resume import stop_after
from tests.training.tools import architecture, grpo, on_each_step, weights


def logged(folder, name):
    return [line[name] for line in lines(folder / "grpo/metrics.jsonl")]


def advantages_of(monkeypatch, folder, reward, **settings):
    found, compute = [], source.advantages_by_span
    monkeypatch.setattr(source, "advantages_by_span", lambda *a: found.extend(compute(*a)) or found)
    grpo(folder, reward, [Problem(0, "q", "4")], batch_size=4, max_steps=1, **settings)
    return found[0]


def script_replies(monkeypatch, texts):
    def sample(self, prompts, sampling, numbers, **_):
        ids = [[*self.chat.encode(text), self.chat.end_of_turn] for text in texts]
        return [Sampled(row, [0.0] * len(row), ended=True) for row in ids]

    monkeypatch.setattr(LocalGenerator, "sample", sample)
    # So that episodes ask `sample` too.
    monkeypatch.setattr(LocalGenerator, "slotted_sampler", lambda *_: None)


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
    advantages = advantages_of(monkeypatch, tmp_path, TraceReward("upstream", True))
    assert advantages == pytest.approx([1.0315, 0.0442, 0.2849, -1.3606], abs=1e-4)


@pytest.mark.parametrize("reward", [TraceReward("strict", True), "digits"], ids=["refine", "plain"])
def test_an_unscored_answer_has_no_advantage_and_stays_out_of_the_mean(
    tmp_path, monkeypatch, reward
):
    answers = ["4", "5", POWER_TOWER, POWER_TOWER]
    script_replies(monkeypatch, [trace(final_answer=f"\\boxed{{{a}}}") for a in answers])
    advantages = advantages_of(monkeypatch, tmp_path, reward, rewards=["think_format", "accuracy"])
    assert advantages == pytest.approx([0.7071, -0.7071, 0, 0], abs=1e-3)
    assert logged(tmp_path, "unscored") == [0.5]


def test_tied_and_cut_off_completions_are_logged_and_warned_of(tmp_path, capsys):
    with pytest.raises(InputError, match="no step had a signal"):
        grpo(tmp_path, reward="constant", max_steps=6, max_completion_length=2, learning_rate=0.1)
    assert logged(tmp_path, "frac_reward_zero_std") == [1.0] * 6
    assert logged(tmp_path, "grad_norm") == [0.0] * 6
    assert min(logged(tmp_path, "completions/clipped_ratio")) > 0.7
    warnings = capsys.readouterr().err
    assert "nothing was learned" in warnings
    assert "cut off. Raise grpo.max_completion_length" in warnings


def test_a_trajectory_has_the_sampled_tokens_and_the_current_policys_probabilities(
    tmp_path, monkeypatch
):
    seen, collect = [], RolloutCollector.collect

    def checked(self, *given):
        collected, chat = collect(self, *given), self.engine.generator.chat
        for each in collected.trajectories:
            own = score_rows(self.policy.model, [each.labelled], 0.6).logprobs
            assert own.tolist() == pytest.approx(each.logprobs, abs=1e-3)
            assert each.messages == [
                *each.problem.prompt,
                {"role": "assistant", "content": each.text},
            ]
            seen.append((*each.policy_versions, chat.encode(each.text) == each.completion_ids))
        return collected

    monkeypatch.setattr(RolloutCollector, "collect", checked)
    grpo(tmp_path, "mean_id", temperature=0.6, learning_rate=1e-2, max_steps=3, eval_size=0)
    assert {version for version, _ in seen} == {0, 1, 2}
    assert not all(is_same for _, is_same in seen)  # Broken UTF-8 does not come back from text.


def test_a_reward_gets_the_trainers_state_also_after_a_resume(tmp_path, monkeypatch):
    states = {}

    class Watching:
        weights = {"score": 1.0}  # noqa: RUF012

        def score(self, rollouts):
            assert (
                states.setdefault(rollouts.trainer_state.global_step, rollouts.trainer_state)
                == rollouts.trainer_state
            )
            return Scores([{"score": float(sum(ids))} for ids in rollouts.ids])

    settings = {"job": {"checkpoint": {"every_steps": 2}}, "max_steps": 4, "eval_size": 0}
    stop_after(monkeypatch, 3, grpo, tmp_path, Watching(), **settings)
    grpo(tmp_path, Watching(), **settings)
    assert [(s.max_steps, s.epoch) for s in states.values()] == [(4, n / 4) for n in range(4)]
    assert 0 == states[0].num_input_tokens_seen < states[2].num_input_tokens_seen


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
    before = {}

    def copy(step, setup):
        before.update({} if step else {n: w.clone() for n, w in setup.model.named_parameters()})

    with on_each_step(copy) as seen, patch("refine_core.training.trainer.export_model"):
        grpo(tmp_path, job=job, lora={}, **settings)
    for name, weight in seen[0].model.named_parameters():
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


def test_a_mixture_of_experts_that_asks_for_its_router_logits_can_sample(tmp_path):
    keys = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    architecture("mixtral", vocab_size=258, **keys).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    grpo(tmp_path, job={"model": str(tmp_path / "base")}, max_steps=1)
    assert logged(tmp_path, "aux_loss")[0] > 0


def test_rloos_baseline_is_the_mean_of_the_other_scored_completions():
    rewards = [1.0, 0.0, None, 0.5, *[None, 3.0, None, None], *[0.1] * 4]
    assert leave_one_out_advantages(rewards, 4) == [0.75, -0.75, *[0] * 10]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"loss_type": "gspo"}, (3e-4, 4e-4, "group")),
        ({"loss_type": "gspo", "epsilon": 0.01}, (0.01, None, "group")),
        ({"loss_type": "rloo"}, (0.2, None, "none")),
        ({"loss_type": "grpo", "importance_sampling_level": "sequence"}, (0.2, None, "group")),
    ],
)
def test_a_loss_brings_its_own_defaults(given, expected):
    how = Grpo.parse(given, "job")
    assert (how.epsilon, how.epsilon_high, how.scale_rewards) == expected
    assert how.importance_sampling_level == "sequence"
    assert Grpo.parse(how.model_dump(), "run.json") == how


@pytest.mark.parametrize(
    ("loss", "key", "value"),
    [
        ("gspo", "importance_sampling_level", "token"),
        ("rloo", "importance_sampling_level", "token"),
        ("rloo", "scale_rewards", "group"),
    ],
)
def test_a_setting_that_would_make_it_another_loss_is_refused(loss, key, value):
    with pytest.raises(InputError, match=f"{key}={value} conflicts.*Remove {key}"):
        Grpo.parse({"loss_type": loss, key: value}, "job")
