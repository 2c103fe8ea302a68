"""GRPO and PPO on a colocated engine, in fp32."""

import os
import shutil
from itertools import chain, repeat
from unittest import mock

import pytest

from refine_core.config.ranks import reserve_port
from refine_core.distributed import RankGroup
from refine_core.errors import StoppedError
from refine_core.generation.generator import Sampling
from refine_core.rollouts.sync import colocated
from refine_core.training.algorithms.base import LOGPROB_GAP
from tests.rollouts.policies import opened
from tests.vllm.tools import LARGEST_GAP, SMOLLM, engines, gaps, stop_after, train

pytestmark = pytest.mark.vllm
LORA = pytest.mark.parametrize("lora", [None, {"r": 4}], ids=["full", "lora"])


def without_sync():
    return mock.patch.object(colocated.ColocatedGenerator, "_send_weights", lambda _: None)


@pytest.mark.parametrize(
    "lora", [pytest.param(None, marks=pytest.mark.exhaustive), {"r": 4}], ids=["full", "lora"]
)
def test_smollm_samples_with_each_steps_weights_also_after_a_resume(tmp_path, lora):
    settings = {"reward": "mean_id", "lora": lora, "batch_size": 4, "max_steps": 4}
    settings |= {"learning_rate": 1e-3 if lora else 1e-5}
    stop_after(3, "grpo", tmp_path / "synced", SMOLLM, **settings)
    shutil.copytree(tmp_path / "synced", tmp_path / "stale")
    synced = gaps(train("grpo", tmp_path / "synced", SMOLLM, **settings))
    with without_sync():
        stale = gaps(train("grpo", tmp_path / "stale", SMOLLM, **settings))
    shutil.rmtree(tmp_path)
    print(f"synced: {synced}, with no sync after step 2: {stale}")
    assert [gap < LARGEST_GAP for gap in synced] == [True] * 4
    assert [gap < LARGEST_GAP for gap in stale] == [True, True, False, False]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_without_the_sync_one_update_shows_in_the_gap(model, tmp_path, method):
    with without_sync():
        first, second = gaps(train(method, tmp_path, model, max_steps=2))
    assert first < LARGEST_GAP < second


@LORA
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_resumed_run_logs_what_an_unbroken_one_does(model, tmp_path, method, lora):
    settings = {"lora": lora, "max_steps": 4, "eval_size": 1, "eval_steps": 2, "temperature": 0.7}
    settings |= {"min_completion_length": 3} if method == "ppo" else {}
    whole = train(method, tmp_path / "whole", model, **settings)
    stop_after(3, method, tmp_path / "broken", model, **settings)
    assert train(method, tmp_path / "broken", model, **settings) == whole
    assert max(gaps(whole)) < LARGEST_GAP
    assert [row["step"] for row in whole if "eval_reward" in row] == [2, 4]


def test_a_version_is_sent_once_and_whole_to_an_engine_on_its_own_port(model, tmp_path):
    port, stream = reserve_port(), colocated.stream_weights
    with (
        engines(),
        mock.patch.object(colocated, "reserve_port", lambda: port),
        mock.patch.object(colocated, "stream_weights", wraps=stream) as sent,
    ):
        _, engine = opened(model, tmp_path)
        assert os.environ["MASTER_PORT"] == str(port)
        for version in (3, 3, 4):
            with engine.synced(version):
                assert engine.generator.sample([], Sampling(1, 1.0)) == []
        assert sent.call_count == 2
        sent.side_effect = lambda *given: iter([*stream(*given)][:-1])
        with pytest.raises(RuntimeError, match="did not load"), engine.synced(5):
            pass


def test_each_request_has_its_own_seed_which_follows_the_jobs(model, tmp_path):
    def seeds(name, seed):
        with mock.patch.object(colocated, "run_requests", wraps=colocated.run_requests) as run:
            logged = train("grpo", tmp_path / name, model, {"seed": seed}, reward="mean_id")
        assert [row["frac_reward_zero_std"] for row in logged] == [0] * 3
        return [each.sampling["seed"] for call in run.call_args_list for each in call.args[1]]

    assert len({*seeds("first", 0), *seeds("other", 1)}) == 2 * 3 * 8


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_an_engine_that_slept_gets_its_weights_back(model, tmp_path, monkeypatch, method):
    """On a CPU sleep keeps the weights, so they are wiped here as a GPU would lose them."""
    from vllm import LLM

    sleep, naps = LLM.sleep, []

    def forgetting(self, level):
        self.apply_model(lambda own: [weight.data.zero_() for weight in own.parameters()])
        naps.append(level)
        sleep(self, level)

    monkeypatch.setattr(LLM, "sleep", forgetting)
    settings = {"vllm_enable_sleep_mode": True, "eval_size": 1, "eval_steps": 1}
    assert max(gaps(train(method, tmp_path, model, **settings))) < LARGEST_GAP
    assert naps == [2] * 7  # At the start, and after each rollout and evaluation.


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16")])
def test_the_engine_computes_in_the_jobs_precision(model, tmp_path, precision, dtype):
    with engines() as started:
        train("grpo", tmp_path, model, {"precision": precision}, max_steps=1)
    assert [str(engine.model_config.dtype) for engine in started] == [f"torch.{dtype}"]


def shifted(monkeypatch, amounts):
    """Make vLLM's log-probabilities too high, each completion's by the next amount."""
    run_requests = colocated.run_requests

    def run(*given, **named):
        samples = run_requests(*given, **named)
        for sample, amount in zip(samples, amounts, strict=False):
            sample.logprobs = [logprob + amount for logprob in sample.logprobs]
        return samples

    monkeypatch.setattr(colocated, "run_requests", run)


def test_a_small_gap_for_each_token_does_not_add_up_against_long_answers(
    model, tmp_path, monkeypatch
):
    shifted(monkeypatch, repeat(0.02))
    [row] = train("grpo", tmp_path, model, max_steps=1, max_completion_length=64)
    assert row["sampling/importance_sampling_ratio/min"] == pytest.approx(0.98, abs=0.005)


def test_the_largest_gap_is_the_largest_of_all_passes_and_steps(model, tmp_path, monkeypatch):
    shifted(monkeypatch, chain([0.5], repeat(0)))
    settings = {"max_steps": 2, "logging_steps": 2, "per_device_train_batch_size": 2}
    logged = train("grpo", tmp_path, model, reward="mean_id", **settings)
    assert gaps(logged) == [pytest.approx(0.5, abs=LARGEST_GAP)]


def test_a_step_that_compares_no_token_logs_no_gap(model, tmp_path):
    [row] = train("grpo", tmp_path, model, reward="constant", max_steps=1, require_signal=False)
    assert (row[f"{LOGPROB_GAP}/mean"], row[f"{LOGPROB_GAP}/max"]) == (None, None)


def test_a_stop_does_not_wait_for_the_rollout(model, tmp_path, monkeypatch):
    from vllm import LLMEngine

    rank_groups, steps, step = [], [], LLMEngine.step
    monkeypatch.setattr(
        "refine_core.training.setup.RankGroup",
        lambda ranks: rank_groups.append(RankGroup(ranks)) or rank_groups[0],
    )

    def signalled(self):
        steps.append(rank_groups[0].request_stop())
        return step(self)

    monkeypatch.setattr(LLMEngine, "step", signalled)
    with pytest.raises(StoppedError):
        train("grpo", tmp_path, model)
    assert len(steps) == 1
