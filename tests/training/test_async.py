"""GRPO with `max_staleness`: its bound, its correction, and what a kill does."""

import signal
from statistics import fmean

import pytest
import torch

from refine_core import InputError, StoppedError
from refine_core.config.training import Grpo
from refine_core.generation.decoding import Decoder
from refine_core.models.logprobs import score_rows
from refine_core.training.algorithms.base import LOGPROB_GAP, MAX_IMPORTANCE_RATIO
from refine_core.training.algorithms.grpo import GrpoLoss
from refine_core.training.memory import Machine, Shape, estimate
from refine_core.training.sources.grpo import GrpoSource
from tests.helpers import lines, problems, refine, sets
from tests.training.test_resume import history, steps_in, stop_after
from tests.training.tools import REWARDS, ending_often, grpo, grpo_context

HOW = {"reward": "low_bytes", "learning_rate": 1e-2, "max_steps": 8, "eval_size": 0}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    model = ending_often(tmp_path_factory.mktemp("model"))
    return {"model": model, "precision": "fp32", "checkpoint": {"every_steps": 2}}


@pytest.fixture
def trained(monkeypatch):
    """Each step with its trajectories."""
    found, collect = [], GrpoSource.collect

    def collecting(self, asked, step):
        found.append((step, (collected := collect(self, asked, step)).trajectories))
        return collected

    monkeypatch.setattr(GrpoSource, "collect", collecting)
    return found


def prompts_in(trained):
    return {step: [each.problem.id for each in own] for step, own in trained}


@pytest.mark.parametrize(("most", "iterations"), [(1, 1), (3, 1), (3, 2)])
def test_it_has_the_synchronous_runs_prompts_and_keeps_to_its_bound(
    tmp_path, job, trained, most, iterations
):
    how = HOW | {"job": job, "num_iterations": iterations, "eval_size": 1, "eval_steps": 3}
    grpo(tmp_path / "sync", **how)
    expected, first = prompts_in(trained), [each.token_ids for each in trained[0][1]]
    trained.clear()
    grpo(tmp_path / "async", max_staleness=most, **how)
    assert prompts_in(trained) == expected
    assert [each.token_ids for each in trained[0][1]] == first
    logged = lines(tmp_path / "async/grpo/metrics.jsonl")
    for step, own in trained:
        lags = [step - version for each in own for version in each.policy_versions]
        assert 0 <= min(lags) <= max(lags) == logged[step]["staleness/max"] <= most
        assert logged[step]["staleness/mean"] == fmean(lags)
    assert any(line.get("staleness/max") for line in logged)
    assert [line["step"] for line in logged if "eval_reward" in line] == [3, 6, 8]


def test_a_stale_token_is_weighed_by_the_samplers_own_probability(tmp_path, job, monkeypatch):
    loss, gaps = GrpoLoss.loss, []

    def checking(self, model, rows, normalizers):
        found, expected = loss(self, model, rows, normalizers), 0.0
        for row in rows:
            with torch.no_grad():
                own_T = score_rows(model, [row.trajectory.labelled]).logprobs
            gaps.append(gaps_T := own_T - torch.tensor(row.trajectory.logprobs))
            ratios = gaps_T.exp().clamp(max=MAX_IMPORTANCE_RATIO).tolist()
            kept = [x for x in ratios if (x <= 2 if row.advantage > 0 else x >= 0.5)]
            expected -= row.advantage * sum(kept)
        assert found.value.item() == pytest.approx(expected / normalizers["tokens"], abs=1e-4)
        return found

    monkeypatch.setattr(GrpoLoss, "loss", checking)
    grpo(tmp_path, job=job, max_staleness=2, **HOW)
    assert gaps[0].abs().max() < 1e-4 < 0.05 < torch.cat(gaps).abs().max()
    logged = history(tmp_path / "grpo")
    assert max(line[f"{LOGPROB_GAP}/max"] or 0 for line in logged) > 0.05
    assert (
        logged[0]["staleness/clipped_ratio"]
        == 0
        < max(x.get("staleness/clipped_ratio", 0) for x in logged)
    )


def test_it_learns(tmp_path, job):
    how, runs = HOW | {"max_steps": 16, "batch_size": 16, "max_staleness": 2}, []
    for seed in range(3):
        grpo(tmp_path / str(seed), job=job | {"seed": seed, "checkpoint": {}}, **how)
        runs.append([line["reward"] for line in history(tmp_path / str(seed) / "grpo")])
    assert fmean(own[0] for own in runs) < 0.3 < 0.5 < fmean(x for own in runs for x in own[-3:])


@pytest.mark.parametrize("skips", [False, True])
def test_after_a_kill_each_step_and_each_prompt_is_trained_once(
    tmp_path, job, trained, monkeypatch, skips
):
    how = HOW | {"job": job, "max_staleness": 3, "rows": problems(16), "skip_tied_prompts": skips}
    stop_after(monkeypatch, 5, grpo, tmp_path, **how)
    before = [*trained]
    trained.clear()
    grpo(tmp_path, **how)
    assert [step for step, _ in trained] == [4, 5, 6, 7]
    assert prompts_in(trained)[4] == prompts_in(before)[4]
    kept = [each for _, own in (*before[:4], *trained) for each in own]
    assert sorted(each.problem.id for each in kept) == sorted([p.id for p in problems(16)] * 4)
    assert min(v for _, own in trained for each in own for v in each.policy_versions) == 4
    assert [line["step"] for line in history(tmp_path / "grpo")] == [*range(1, 9)]


def test_sigterm_saves_every_step_that_was_trained(tmp_path, job, trained, monkeypatch):
    step = Decoder.step

    def stopping(self):
        if len(trained) == 3:
            signal.raise_signal(signal.SIGTERM)
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(Decoder, "step", stopping)
        grpo(tmp_path, job=job, max_staleness=2, **HOW)
    assert steps_in(tmp_path / "grpo")[-1] == len(trained) == 3
    grpo(tmp_path, job=job, max_staleness=2, **HOW)
    assert [step for step, _ in trained] == [*range(8)]


@pytest.mark.real
@pytest.mark.parametrize(
    "sharding",
    ["fsdp=true", pytest.param("deepspeed=zero3", marks=pytest.mark.exhaustive)],
)
def test_two_ranks_each_play_their_share(tmp_path, job, sharding):
    """With a tool, so that the ranks' collectives run in the update's own thread."""
    own = [f"rewards={REWARDS}:low_bytes", "max_steps=4", "max_staleness=2", "eval_size=1"]
    own += ["batch_size=8", "max_completion_length=8", "tools=tests/tools/games.py:add"]
    changes = sets(f"model={job['model']}", sharding, *(f"grpo.{each}" for each in own))
    where = ["--stage", "grpo", "--output", tmp_path, "--nproc", 2]
    refine("run", "jobs/smoke/grpo.yaml", *where, *changes)
    logged = history(tmp_path / "grpo")
    assert 0 < max(line["staleness/max"] for line in logged) <= 2
    assert all(line["grad_norm"] for line in logged)
    assert "eval_reward" in logged[3]


@pytest.mark.parametrize(
    "other", [{"num_iterations": 3}, {"max_refill_rounds": 1}, {"vllm_enable_sleep_mode": True}]
)
def test_a_setting_that_would_defeat_it_is_refused_by_name(tmp_path, other):
    with pytest.raises((InputError, ValueError), match=next(iter(other))):
        grpo_context(tmp_path, max_staleness=2, **other)


def test_the_memory_estimate_keeps_the_cache_during_the_update():
    shape = Shape(10**9, 10**9, 24, 2048, 8192, 512, 32000)
    apart, beside = (estimate(shape, Grpo(max_staleness=n), Machine(), 4, 600) for n in (0, 2))
    assert beside.total - apart.total == pytest.approx(32 * 600 * 24 * 2 * 512 * 2)
