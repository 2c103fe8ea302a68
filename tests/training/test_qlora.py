"""QLoRA on real bitsandbytes, which has a CPU backend."""

import subprocess
import sys
from importlib.util import find_spec
from statistics import fmean

import pytest
import torch

from refine_core import InputError
from refine_core.generation.loading import load_chat
from refine_core.models import quantization, tiny
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.logprobs import label_logprobs
from refine_core.models.quantization import dequantized
from refine_core.rollouts.sync.weights import named_weights, stream_weights
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.resources import check_memory
from refine_core.stages.calibration import held_out_by
from refine_core.stages.data import JobData
from tests.export.test_adapters import assert_adapter_is_the_model
from tests.export.tools import alone, base_in_bf16, entry, gap, job_file, pipeline, trained
from tests.helpers import context_of, job_of, lines, refine
from tests.rollouts.policies import policy_of
from tests.training.test_resume import stop_after
from tests.training.tools import architecture, grpo, on_each_step, ppo, sft, weights
from tests.vllm.tools import SMOLLM

SLOW = [pytest.mark.real, pytest.mark.exhaustive]
QLORA = {"load_in_4bit": True}
pytestmark = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is missing")


def test_it_learns_on_4_bit_weights_and_vllm_would_get_that_very_policy(tmp_path):
    gaps = []

    def compare(step, setup):
        layer = setup.model.get_base_model().model.layers[0].mlp.up_proj
        packed, whole = layer.base_layer.weight, tiny.causal().model.layers[0].mlp.up_proj.weight
        assert (packed.dtype, 2 * packed.numel()) == (torch.uint8, whole.numel())
        assert 0.01 < (dequantized(packed) - whole).norm() / whole.norm() < 0.15
        sent = dict(named_weights(stream_weights(policy_of(setup.model), torch.float32)))
        (copy := tiny.causal()).load_state_dict(sent)
        gaps.append(gap(copy, setup.model))

    with on_each_step(lambda step, setup: step == 11 and compare(step, setup)):
        sft(tmp_path, lora=QLORA, learning_rate=5e-3, max_steps=12, batch_size=4, eval_samples=0)
    losses = [line["loss"] for line in lines(tmp_path / "sft/metrics.jsonl")]
    assert losses[-1] < 0.8 * losses[0]
    assert max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("train", "keys", "job"),
    [
        (sft, {"eval_samples": 0}, {"precision": "bf16"}),
        pytest.param(grpo, {"beta": 0.1, "reward": "mean_id"}, {}, marks=pytest.mark.real),
        pytest.param(sft, {"gradient_checkpointing": True}, {}, marks=SLOW),
        pytest.param(ppo, {"reward": "mean_id"}, {"model": "tiny:seq2seq"}, marks=SLOW),
    ],
)
def test_it_resumes_bit_for_bit_though_evaluations_came_between(
    tmp_path, monkeypatch, train, keys, job
):
    how = {"job": job | {"checkpoint": {"every_steps": 1}}, "lora": QLORA, "eval_steps": 1} | keys
    how |= {"max_steps": 3, "batch_size": 8, "learning_rate": 1e-2}
    train(tmp_path / "whole", **how)
    stop_after(monkeypatch, 2, train, tmp_path / "broken", **how)
    train(tmp_path / "broken", **how)
    assert torch.equal(*(weights(tmp_path / x / train.__name__) for x in ("whole", "broken")))


@pytest.mark.parametrize("kind", ["dpo", pytest.param("reward_model", marks=pytest.mark.real)])
def test_its_adapters_give_the_merged_model_on_the_unquantized_base(tmp_path, kind):
    stages = entry("warm", lora=QLORA), entry("next", kind, QLORA)
    job = pipeline(*stages, model=base_in_bf16(tmp_path / "base"), precision="bf16")
    assert_adapter_is_the_model(trained(tmp_path / "run", job), "next")


def checked(target=Target("later"), lora=QLORA, **keys):  # noqa: B008
    job, found = job_of("sft", sft={"lora": lora}, **keys), Findings()
    check_memory(job, "sft", job.sft, ModelSpec.of(job, job.model), 128, target, found)
    return found


@pytest.mark.parametrize("keys", [{"fsdp": True}, {"deepspeed": "zero2"}], ids=str)
def test_the_check_refuses_a_backend_that_splits_weights(keys):
    with pytest.raises(InputError, match=rf"load_in_4bit: `{min(keys)}` cannot hold"):
        checked(**keys)


def test_bitsandbytes_is_needed_only_where_the_job_runs(monkeypatch):
    monkeypatch.setattr(quantization, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"refine-core\[qlora\]"):
        checked()
    assert checked(Target("on a cluster", gpus=1)).lines


def test_a_model_that_fits_a_gpu_only_in_4_bits_is_told_so(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    with torch.device("meta"):  # Llama 3's shape, with 16 of its 80 layers: 14 billion weights.
        architecture("llama", 16, **sizes, head_dim=128).config.save_pretrained(tmp_path)
    keys = {"model": str(tmp_path), "resources": {"gpu_memory_gb": 24}}
    target = Target("on a cluster", gpus=1)
    [fault] = checked(target, {}, **keys).faults.found
    assert "Use sft.lora.load_in_4bit" in str(fault)
    assert checked(target, **keys).lines


@pytest.mark.real
@pytest.mark.exhaustive
def test_smollm_s_export_keeps_what_it_learnt_in_4_bits(tmp_path):
    rows = JobData.conversations(job_of("sft")).splits.train[:160]
    how = {"learning_rate": 5e-4, "batch_size": 4, "max_steps": 12, "eval_size": 16}
    job = {"model": SMOLLM, "precision": "bf16"}
    in_4_bits = sft(tmp_path, rows, job, lora=QLORA, eval_samples=0, **how)["eval_loss"]
    held, losses = held_out_by(context_of(tmp_path, "sft"), "sft", rows), []
    for name in (SMOLLM, str(tmp_path / "sft/model")):
        chat = load_chat(spec := ModelSpec(name, precision="fp32"))
        labelled = [each for row in held for each in chat.labelled(row.messages)]
        found = label_logprobs(load_model(spec, chat), labelled)
        losses.append(-fmean(logprob for row in found for logprob in row))
    before, exported = losses
    print(
        f"Held-out loss: {before:.3f} before, {in_4_bits:.3f} in 4 bits, {exported:.3f} exported."
    )
    assert abs(exported - in_4_bits) < 0.25 * (before - in_4_bits)


@pytest.mark.real
@pytest.mark.exhaustive
def test_two_ranks_train_as_one_does(tmp_path):
    one = trained(tmp_path / "one", job := alone(lora=QLORA))
    refine("run", job_file(tmp_path, job), "--output", tmp_path / "two", "--stage=sft", "--nproc=2")
    found, expected = (lines(x / "sft/metrics.jsonl") for x in (tmp_path / "two", one))
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], abs=1e-4)


@pytest.mark.real
@pytest.mark.exhaustive
def test_its_import_fetches_no_kernel_and_prints_nothing():
    code = """
import sys, types
asked = sys.modules["kernels"] = types.ModuleType("kernels")
asked.__spec__ = sys.__spec__
from refine_core.models.quantization import bitsandbytes
asked.get_kernel = lambda *_, **__: print("asked")
assert bitsandbytes() and sys.modules["kernels"] is asked
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""
