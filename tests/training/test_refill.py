"""A step whose groups tie samples further prompts."""

import signal
from statistics import fmean

import pytest
import torch

from refine_core import StoppedError
from refine_core.rollouts.collector import RolloutCollector
from refine_core.training.algorithms.grpo import GrpoLoss
from refine_core.training.sources.base import data_order
from tests.helpers import lines, refine, sets
from tests.training.test_grpo import logged
from tests.training.test_resume import history
from tests.training.tools import REWARDS, ending_often, grpo, weights

REFILL = {"reward": "on_every_third_row", "max_refill_rounds": 2, "eval_size": 0}
REFILL |= {"batch_size": 6, "num_generations": 2, "max_steps": 6, "learning_rate": 3e-3}


@pytest.fixture
def rounds(monkeypatch):
    """Each one's step, draw and trajectories."""
    seen, collect = [], RolloutCollector.collect

    def recorded(self, problems, draw, state):
        collected = collect(self, problems, draw, state)
        seen.append((state.global_step, draw, collected.trajectories))
        return collected

    monkeypatch.setattr(RolloutCollector, "collect", recorded)
    return seen


def test_every_signal_is_trained_on_and_the_log_is_of_all_that_was_sampled(
    tmp_path, monkeypatch, rounds
):
    trained, counts, loss = {}, {}, GrpoLoss.loss

    def recorded(self, model, rows, normalizers):
        trained.setdefault(rounds[-1][0], []).extend(row.trajectory for row in rows)
        counts[rounds[-1][0]] = normalizers["completions"]
        return loss(self, model, rows, normalizers)

    monkeypatch.setattr(GrpoLoss, "loss", recorded)
    grpo(tmp_path, job={"model": ending_often(tmp_path / "base")}, **REFILL | {"max_steps": 12})
    read = [each.problem.id for *_, own in rounds for each in own[::2]]
    assert read == data_order(11, len(read), 0)
    assert len({draw for _, draw, _ in rounds}) == len(rounds)
    for step, line in enumerate(lines(tmp_path / "grpo/metrics.jsonl")):
        own = [trajectories for number, _, trajectories in rounds if number == step]
        sampled = [each for trajectories in own for each in trajectories]
        useful = [each for each in sampled if each.reward != 1]
        assert trained[step] == useful
        assert counts[step] == max(6, len(useful))
        assert len(useful) >= 6 or len(own) == 3
        assert sum(each in useful for before in own[:-1] for each in before) < 6
        assert line["refill/rounds"] == len(own) - 1
        assert line["refill/sampled_groups"] == len(sampled) / 2
        assert line["refill/signal_groups"] == len(useful) / 2
        assert line["frac_reward_zero_std"] == pytest.approx(1 - len(useful) / len(sampled))
        assert line["reward"] == pytest.approx(fmean(each.reward for each in sampled))
        assert line["completions/mean_length"] == fmean(len(each.logprobs) for each in sampled)
    groups = logged(tmp_path, "refill/signal_groups")
    assert min(groups) < 3 < max(groups)


def test_without_ties_it_changes_nothing(tmp_path):
    for name, most in (("on", 2), ("off", 0)):
        grpo(tmp_path / name, "mean_id", max_steps=2, max_refill_rounds=most, learning_rate=3e-3)
    assert logged(tmp_path / "on", "refill/rounds") == [0, 0]
    assert torch.equal(weights(tmp_path / "on/grpo"), weights(tmp_path / "off/grpo"))


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_run_that_is_stopped_within_an_extra_round_resumes_to_the_same_end(
    tmp_path, monkeypatch, capsys, iterations
):
    settings, collect = REFILL | {"num_iterations": iterations}, RolloutCollector.collect

    def stopping(self, problems, draw, state):
        if state.global_step == 4 and draw != 5:
            signal.raise_signal(signal.SIGTERM)
        return collect(self, problems, draw, state)

    grpo(tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(RolloutCollector, "collect", stopping)
        grpo(tmp_path / "broken", **settings)
    grpo(tmp_path / "broken", **settings)
    assert "resuming after step 4" in capsys.readouterr().err
    whole, broken = tmp_path / "whole/grpo", tmp_path / "broken/grpo"
    assert history(broken) == history(whole)
    assert torch.equal(weights(broken), weights(whole))


@pytest.mark.real
@pytest.mark.exhaustive
def test_two_ranks_refill_as_one_does(tmp_path):
    keys = [f"grpo.rewards={REWARDS}:on_every_third_row", "grpo.max_refill_rounds=2"]
    keys += ["grpo.max_completion_length=8", "grpo.learning_rate=1e-3", "precision=fp32"]
    job = ["run", "jobs/smoke/grpo.yaml", "--stage=grpo", *sets(*keys)]
    for ranks in ("1", "2"):
        refine(*job, "--nproc", ranks, "--output", tmp_path / ranks)
    assert max(logged(tmp_path / "1", "refill/rounds")) > 0
    for one, two in zip(history(tmp_path / "1/grpo"), history(tmp_path / "2/grpo"), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-5)
