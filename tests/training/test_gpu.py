import pytest
import torch

from eval.gpu_check import attention, steps
from eval.gpu_check.models import REAL, TINY
from eval.machines import Machines
from refine_core.config.ranks import Ranks
from refine_core.models import tiny
from refine_core.models.names import has_vllm
from refine_core.telemetry import meter
from tests.generation.test_packing import (
    FITTING,
    assert_bf16_is_near_fp32,
    assert_greedy_is_generates,
    assert_scores_are_the_plain_models,
)
from tests.helpers import lines, refine, sets
from tests.kube import until
from tests.test_gpu_path import NOT_WAITING, WAITING, assert_waits_are_counted
from tests.training.parity import SOME, gaps
from tests.training.tools import REWARDS, architecture, grpo, ppo, sft, weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_both_trainers_learn_on_cuda_in_its_own_precision(tmp_path, lora):
    same = {"job": {"precision": "auto"}, "lora": lora, "learning_rate": 5e-3, "max_steps": 40}
    sft(tmp_path, **same)
    grpo(tmp_path, batch_size=32, num_generations=8, **same)
    losses = [line["loss"] for line in lines(tmp_path / "sft/metrics.jsonl")]
    rewards = [line["reward"] for line in lines(tmp_path / "grpo/metrics.jsonl")]
    assert losses[-1] < 0.8 * losses[0]
    assert sum(rewards[-10:]) > sum(rewards[:10])
    assert torch.cuda.max_memory_allocated() > 0


@pytest.mark.parametrize("model", ["tiny:causal", "tiny:seq2seq"])
def test_ppo_learns_on_cuda_in_its_own_precision(tmp_path, model):
    settings = {"batch_size": 32, "learning_rate": 3e-3, "max_steps": 40, "kl_coef": 0.001}
    ppo(tmp_path, "low_bytes", {"precision": "auto", "model": model}, **settings)
    assert lines(tmp_path / "ppo/metrics.jsonl")[-1]["reward"] > 0.8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize(
    "backend", ["fsdp=false", "fsdp=true", *(f"deepspeed=zero{n}" for n in (2, 3, "3_offload"))]
)
def test_two_gpus_stop_resume_and_export(tmp_path, backend):
    job = ["jobs/smoke/refine.yaml", "--output", tmp_path / "run", "--nproc", 2]
    job += sets(backend, "sft.max_steps=200", "checkpoint.every_steps=10")
    with Machines(tmp_path) as machines:
        machines.start(*job)
        assert machines.until((tmp_path / "run/sft/checkpoints/step-10").exists), machines.log()
        machines.runners[0].terminate()
        assert machines.wait() == [143]
        assert machines.run(*job) == [0], machines.log()
        assert "sft: resuming after step" in machines.log()
    losses = [line["loss"] for line in lines(tmp_path / "run/sft/metrics.jsonl")]
    assert (len(losses), losses[-1] < 0.8 * losses[0]) == (200, True)
    assert weights(tmp_path / "run/grpo").numel() == tiny.causal().num_parameters()


@pytest.mark.skipif(not has_vllm(), reason="vLLM is not installed")
@pytest.mark.parametrize("sleeps", ["false", "true"])
def test_vllm_samples_for_training_and_for_the_audit(tmp_path, sleeps):
    settings = ["engine=vllm", "grpo.max_steps=3", f"grpo.vllm_enable_sleep_mode={sleeps}"]
    refine("run", "jobs/laptop/grpo.yaml", "--output", tmp_path, *sets(*settings))
    logged = lines(tmp_path / "grpo/metrics.jsonl")
    assert max(row["sampling/sampling_logp_difference/mean"] for row in logged) < 0.1
    for folder in ("audit", "audit/base"):
        verdicts = [row["verdict"] for row in lines(tmp_path / folder / "responses.jsonl")]
        assert verdicts.count("correct") > 5


@pytest.mark.skipif(not has_vllm(), reason="vLLM is not installed")
@pytest.mark.parametrize("lora", ["null", "{}"], ids=["full", "lora"])
@pytest.mark.parametrize(("method", "penalty"), [("grpo", "beta"), ("ppo", "kl_coef")])
def test_vllm_has_the_weights_of_each_step_and_of_a_resumed_run(tmp_path, method, penalty, lora):
    """The rate is so high that weights of another step would give other probabilities."""
    own = [f"rewards=['{REWARDS}:digits']", f"lora={lora}", "max_steps=12", f"{penalty}=1e-6"]
    own += [f"learning_rate={3e-4 if lora == 'null' else 3e-3}", "max_completion_length=32"]
    job = [f"jobs/laptop/{method}.yaml", "--output", tmp_path / "run"]
    job += sets("model=HuggingFaceTB/SmolLM2-135M-Instruct", "engine=vllm", "data.max_eval=4")
    job += sets("data.train=builtin:arithmetic")  # Its answers differ in their share of digits.
    job += sets("checkpoint.every_steps=4", *(f"{method}.{setting}" for setting in own))
    with Machines(tmp_path) as machines:
        machines.start(*job)
        saved = tmp_path / "run" / method / "checkpoints/step-4"
        assert machines.until(saved.exists), machines.log()
        machines.runners[0].terminate()
        assert machines.wait() == [143]
        assert machines.run(*job) == [0], machines.log()
        assert f"{method}: resuming after step" in machines.log()
    logged = lines(tmp_path / "run" / method / "metrics.jsonl")
    apart = [row["sampling/sampling_logp_difference/mean"] for row in logged]
    assert (len(apart), max(apart) < 0.05) == (12, True)
    assert max(row["kl"] for row in logged[:5]) > 0.25


@pytest.mark.parametrize("kind", FITTING)
def test_a_packed_model_is_as_right_on_cuda(kind):
    model = architecture(kind, **FITTING[kind]).cuda()
    assert_greedy_is_generates(model)
    assert_scores_are_the_plain_models(model)


def test_in_bf16_the_packed_path_is_near_fp32_on_cuda():
    assert_bf16_is_near_fp32(architecture("llama", **FITTING["llama"]).cuda())


@pytest.mark.parametrize("size", [TINY, REAL], ids=lambda size: size.name)
def test_both_kinds_of_packed_attention_are_right_on_cuda(size):
    assert attention.in_one_call(size.causal)["largest gap"] < 2e-2
    assert attention.row_by_row(size.causal)["largest gap"] < 1e-4


@pytest.mark.parametrize("name", WAITING | NOT_WAITING)
def test_cuda_waits_where_the_count_on_a_cpu_says_that_it_would(name):
    assert_waits_are_counted(name)


def test_an_update_and_a_scoring_wait_only_for_their_results_on_cuda(tmp_path):
    assert steps.update_waits(tmp_path) == {"most waits in an update": 2}
    assert steps.scoring_waits(tmp_path) == {"most waits": 1}


@pytest.mark.parametrize("case", SOME, ids=str)
def test_loss_and_gradient_are_trls_on_cuda(tmp_path, case):
    assert max(gaps(tmp_path, case)) < 1e-4


def test_a_busy_gpu_is_exported_as_busy():
    matrix = torch.ones(8192, 8192, device="cuda")

    def is_busy():
        for _ in range(20):
            (matrix @ matrix).sum().item()
        return 0.2 < dict(meter._snapshot(Ranks()))["gpu_utilization_ratio", "0"] <= 1

    assert until(is_busy)
