import os
import shutil
import signal
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest

from refine_core.errors import InputError, TransientError
from refine_core.inference import tiny
from refine_core.inference.connect import open_model
from refine_core.inference.generator import Sampling
from refine_core.inference.models import ModelSpec
from refine_core.inference.vllm import end_with_us
from refine_core.ranks import Ranks
from refine_core.runs.launcher import free_port
from refine_core.runs.preflight import check_inputs
from refine_core.storage.journal import UNKEPT, Journal
from refine_core.storage.store import FolderStore
from refine_core.training.grpo import train_grpo
from refine_core.training.rewards import WeightedRewards
from tests.helpers import context_of, job_of, lines, problems
from tests.inference import standin_vllm
from tests.training import tools
from tests.training.test_resume import JOB, stop_after
from tests.training.tools import ppo

PROMPTS = [problem.prompt for problem in problems(5)]


@pytest.fixture
def engines(monkeypatch):
    with mock.patch.dict(os.environ):
        yield standin_vllm.install(monkeypatch)


@pytest.fixture
def model(tmp_path):
    for part in (tiny.causal(), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def opened(model, engine="vllm", journal=UNKEPT):
    return open_model(ModelSpec(model, precision="fp32", engine=engine), 2, journal)


def test_it_answers_in_order_as_the_model_itself_does(engines, model):
    with opened(model, "auto") as own, opened(model) as fast:
        greedy = Sampling(8, temperature=0)
        assert fast.generate(PROMPTS, greedy) == own.generate(PROMPTS, greedy)
        copies = fast.generate(PROMPTS[:1] * 4, Sampling(8, temperature=1))
    assert len(set(copies)) == 4
    assert [engine.is_up for engine in engines] == [False]


def test_the_engine_starts_only_when_needed_and_leaves_the_gpu_to_scoring(engines, model, tmp_path):
    journal = Journal(FolderStore(tmp_path), "kept")
    with opened(model, journal=journal) as generator:
        first = generator.generate(PROMPTS, Sampling(4))
        generator.generate(PROMPTS, Sampling(100))
        assert [engine.options["max_model_len"] for engine in engines] == [64, 256]
        assert generator.model.config.vocab_size == 258
        assert not any(engine.is_up for engine in engines)
    with opened(model, journal=journal) as generator:
        assert generator.generate(PROMPTS, Sampling(4)) == first
    assert len(engines) == 2


@pytest.mark.parametrize(("last_words", "ending"), [(b"", signal.SIGKILL), (b"\n", signal.SIGTERM)])
def test_an_engine_is_killed_only_if_its_owner_goes_without_a_word(last_words, ending):
    with subprocess.Popen(["sleep", "600"]) as engine:
        end_with_us([SimpleNamespace(pid=engine.pid)]).communicate(last_words)
        engine.terminate()
    assert engine.returncode == -ending


@pytest.mark.parametrize(("rows", "ranks", "size"), [(300, 8, 38), (5000, 2, 834), (0, 1, 1)])
def test_every_rank_gets_its_share(engines, model, rows, ranks, size):
    with opened(model, journal=Journal(ranks=Ranks(0, ranks, ranks))) as generator:
        assert generator._batch_size(rows) == size


def grpo(folder, model, **more):
    settings = {"rewards": "tests.training.rewards_for_tests:digits", "learning_rate": 1e-2}
    settings |= {"batch_size": 8, "max_steps": 4, "max_completion_length": 8, "eval_steps": 2}
    context = context_of(folder, "grpo", model=model, engine="vllm", grpo=settings | more)
    job = context.job
    train_grpo(
        context, ModelSpec.of(job, model), problems(20), WeightedRewards(job.grpo.rewards), job.grpo
    )
    return lines(folder / "grpo/metrics.jsonl")


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_rollouts_and_evaluations_use_the_weights_of_their_step(engines, model, tmp_path, lora):
    logged = grpo(tmp_path, model, lora=lora)
    [engine] = engines
    assert engine.loads == 5  # Before each step, and for the last evaluation.
    assert max(row["sampling/sampling_logp_difference/max"] for row in logged) < 1e-3
    assert max(row["grad_norm"] for row in logged) > 0
    assert [row["step"] for row in logged if "eval_reward" in row] == [2, 4]


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_ppo_samples_with_the_weights_of_its_step_less_the_value_head(
    engines, model, tmp_path, lora
):
    settings = {"lora": lora, "learning_rate": 1e-2, "max_steps": 3, "min_completion_length": 2}
    ppo(tmp_path, "low_bytes", {"model": model, "engine": "vllm"}, **settings)
    logged = lines(tmp_path / "ppo/metrics.jsonl")
    assert engines[0].loads == 4
    assert max(row.get("sampling/sampling_logp_difference/mean", 0) for row in logged) < 1e-4
    assert abs(logged[0]["kl"]) < 1e-5 < abs(logged[-1]["kl"])


@pytest.mark.parametrize("train", [tools.grpo, ppo], ids=["grpo", "ppo"])
def test_a_new_engine_gets_the_resumed_weights(engines, model, tmp_path, monkeypatch, train):
    settings = {"job": JOB | {"model": model, "engine": "vllm"}, "reward": "low_bytes"}
    settings |= {"learning_rate": 1e-2, "max_steps": 3, "eval_size": 0}

    def gap_of_the_last_step(folder):
        train(folder, **settings)
        last = lines(folder / train.__name__ / "metrics.jsonl")[-1]
        return last["sampling/sampling_logp_difference/mean"]

    stop_after(monkeypatch, 3, train, tmp_path / "fresh", **settings)
    shutil.copytree(tmp_path / "fresh", tmp_path / "stale")
    assert gap_of_the_last_step(tmp_path / "fresh") < 1e-4
    assert [engine.loads for engine in engines] == [3, 1]
    monkeypatch.setattr(standin_vllm.Llm, "load_weights", lambda *_: None)
    assert gap_of_the_last_step(tmp_path / "stale") > 0.05


def test_a_small_gap_for_each_token_does_not_add_up_against_long_answers(
    engines, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(standin_vllm.Llm, "gap", 0.02)
    [row] = grpo(tmp_path, model, max_steps=1, max_completion_length=64)
    assert row["sampling/importance_sampling_ratio/min"] == pytest.approx(0.98, abs=0.005)


def test_a_rollout_server_that_is_away_is_a_passing_fault(engines, model, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.generation.vllm_client.is_vllm_available", lambda **_: True)
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "0.000001")
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(TransientError, match=f"vLLM server at {url} gave no answer"):
        grpo(tmp_path, model, vllm_mode="server", vllm_server_base_url=url)


def test_asking_for_vllm_without_it_gives_the_command(model, monkeypatch):
    monkeypatch.setattr("refine_core.inference.names.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"refine-core\[vllm\]"):
        check_inputs(job_of("sft", model=model, engine="vllm"))
    with pytest.raises(InputError, match="cannot load tiny:causal"):
        check_inputs(job_of("sft", engine="vllm"))
