"""GRPO and PPO on episodes, with a model that really calls."""

from statistics import fmean

import pytest
import torch

from refine_core import TransientError
from refine_core.data.records import Problem
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.play import play
from refine_core.rollouts.players import TokenPlayer
from tests.helpers import lines
from tests.tools.players import GAMES, ROWS, checked_trajectories, train, without_times
from tests.tools.test_toolbox import toolbox
from tests.training.test_resume import stop_after
from tests.training.tools import weights

METHODS = pytest.mark.parametrize("method", ["grpo", "ppo"])


@METHODS
def test_the_trained_tokens_are_the_sampled_ones_with_their_probabilities(caller, tmp_path, method):
    with checked_trajectories() as found:
        train(method, tmp_path, caller, temperature=1.0)
    print(f"{len(found)} trajectories, largest gap {max(gap for _, gap in found):.2g}")
    assert max(gap for _, gap in found) < 1e-4
    assert {2, 3} <= {len(each.policy_versions) for each, _ in found}
    logged = lines(tmp_path / method / "metrics.jsonl")[0]
    first = [each for each, _ in found[:8]]
    assert logged["tools/turns"] == fmean(len(each.policy_versions) for each in first)
    assert logged["tools/call_frequency"] == fmean(each.tool_usage.calls for each in first) > 1
    assert logged["rewards/Counter/mean"] == logged["reward"] < 0 < logged["tools/time"]


@pytest.mark.parametrize(("method", "environment"), [("grpo", "AsyncCounter"), ("ppo", "Counter")])
def test_a_run_with_an_environment_resumes_bit_for_bit(
    caller, tmp_path, monkeypatch, method, environment
):
    how = {"max_steps": 4, "environment": environment, "eval_size": 1, "eval_steps": 2}
    # Without its column, each `reset` draws the target.
    monkeypatch.setattr("tests.tools.players.ROWS", [_bare(i) for i in range(10)])
    train(method, tmp_path / "whole", caller, **how)
    stop_after(monkeypatch, 3, train, method, tmp_path / "broken", caller, **how)
    train(method, tmp_path / "broken", caller, **how)
    whole, broken = (tmp_path / name / method for name in ("whole", "broken"))
    logs = [without_times(lines(each / "metrics.jsonl")) for each in (whole, broken)]
    assert logs[0] == logs[1]
    assert any(row["grad_norm"] for row in logs[0][2:])
    assert lines(broken / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert torch.equal(weights(broken), weights(whole))


def _bare(number):
    return Problem(number, f"{number}.", None)


def test_rewards_get_the_turns_and_the_environments_beside_its_own_reward(caller, tmp_path):
    with checked_trajectories() as found:
        train("grpo", tmp_path, caller, rewards=[f"{GAMES}:total"], max_steps=1)
    for each, _ in found:
        total, target = each.rewards["total"], each.problem.columns["target"]
        assert each.reward == total - abs(total - target)
        assert each.problem.question.endswith(". Go.")


def test_the_limits_on_turns_and_on_the_models_tokens_hold(caller, tmp_path):
    how = {"tools": f"{GAMES}:add", "environment": None, "rewards": f"{GAMES}:called_twice"}
    how["require_signal"] = False
    with checked_trajectories() as found:
        train("grpo", tmp_path, caller, max_completion_length=130, batch_size=16, **how)
    assert {each.finish_reason for each, _ in found} >= {"stop", "length"}
    assert max(len(each.logprobs) for each, _ in found) == 130
    assert {len(each.logprobs) for each, _ in found if each.is_truncated} == {130}
    with checked_trajectories() as found:
        train("grpo", tmp_path / "short", caller, max_turns=2)
    stopped = [each for each, _ in found if each.finish_reason == "max_turns"]
    assert {(len(each.policy_versions), each.tool_usage.calls) for each in stopped} == {(2, 2)}
    assert all(each.loss_mask[-1] and "tool_calls" in each.turns[-1] for each in stopped)


@METHODS
def test_an_outage_leaves_an_episode_unscored(caller, tmp_path, capsys, method):
    with checked_trajectories() as found:
        train(method, tmp_path, caller, environment="Flaky", batch_size=16, max_steps=1)
    lost = [each for each, _ in found if each.fault]
    assert 0 < len(lost) < len(found)
    assert {(each.reward, *each.rewards.values()) for each in lost} == {(None, None)}
    [logged] = lines(tmp_path / method / "metrics.jsonl")
    assert logged["unscored"] == logged["tools/fault_ratio"] == len(lost) / 16
    assert logged["reward"] == fmean(each.reward for each, _ in found if not each.fault)
    assert "the tool add could not do its work: ConnectionResetError" in capsys.readouterr().err


def test_an_episode_that_outgrows_the_engine_and_not_the_model_is_no_wrong_answer(caller):
    generator, box = LocalGenerator.load(ModelSpec(caller), 8), toolbox(environment="Counter")

    def played(context, engine):
        generator.context, generator.max_length = context, engine
        [episode] = episodes = box.start(ROWS[:1], [0], 0)
        play(episodes, TokenPlayer(generator), box, Sampling(200, 0))
        return episode

    prompt = played(1024, 1024).loss_mask.index(True)
    assert "that vLLM was started for" in played(1024, prompt + 201).fault
    cut = played(prompt + 80, prompt + 80)
    assert (cut.fault, cut.finish_reason, cut.tool_calls) == (None, "length", 1)


def test_a_step_with_no_whole_episode_ends_the_run_with_the_cause(caller, tmp_path):
    with pytest.raises(TransientError, match=r"reset failed: KeyError: 'board' \(.*games.py, line"):
        train("grpo", tmp_path, caller, environment="Broken")
    assert not (tmp_path / "grpo/model").exists()
