"""The checks, in parts. Those here use only the `refine` command and what a run stores."""

import json
import math
import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from eval.gpu_check import probes
from eval.gpu_check.harness import ROOT, Check, Figures, Harness, require
from refine_core.config.ranks import reserve_port
from refine_core.generation.loading import load_chat
from refine_core.models.labels import IGNORED
from refine_core.models.loading import ModelSpec
from refine_core.storage.files import read_jsonl
from refine_core.training.algorithms.base import LOGPROB_GAP

_STEPS = 12
_ROUNDING = 0.05
"""The share by which another precision may move a loss."""
_KERNEL_NOISE = 0.01
"""The share by which a repeated run may: GPU kernels do not add up in a fixed order."""
_QUANTIZATION = 0.25
"""The share by which 4-bit weights may."""
_LARGEST_GAP = 0.05
"""Between the two engines' log-probabilities in bf16, as a mean over a step's tokens."""
_LEAST_KL = 0.02
"""A policy this far from its start differs from it by about 0.2 in a token's log-probability."""


def smoke_job(method: str, on: Harness) -> Figures:
    on.run(on.job(method, on.folder, []))
    require((on.folder / "audit/report.html").is_file(), "it left no report")
    logs = [read_jsonl(path) for path in on.folder.glob("*/metrics.jsonl")]
    require(bool(logs) and all(logs), "it logged no step")
    return {"trained stages": len(logs), "steps": sum(map(len, logs))}


def bf16(on: Harness) -> Figures:
    on.run(_sft(on, on.folder, "precision=fp32"))
    rounded, exact = _losses(_baseline(on)), _losses(on.folder)
    require(rounded[-1] < 0.9 * rounded[0], f"the loss went from {rounded[0]} to {rounded[-1]}")
    require(rounded != exact, "bf16 and fp32 gave the same losses, so one was not used")
    return {"loss against fp32": _within(_ROUNDING, rounded, exact)}


def resume(on: Harness) -> Figures:
    on.kill_and_resume(_sft(on, on.folder, "checkpoint.every_steps=4"), on.folder / "sft")
    allowed = _KERNEL_NOISE if on.has_gpu else 0
    return {"loss against unbroken": _within(allowed, _losses(on.folder), _losses(_baseline(on)))}


def export(on: Harness) -> Figures:
    return _exported(_baseline(on))


def export_lora(on: Harness) -> Figures:
    rate = f"sft.learning_rate={3 * on.size.learning_rate}"
    on.run(_sft(on, on.folder, "sft.lora={}", rate))
    return _exported(on.folder)


def qlora(on: Harness) -> Figures:
    """The export has the adapters on the unquantized model, so its loss is only near."""
    own = ["sft.lora={load_in_4bit: true}", f"sft.learning_rate={3 * on.size.learning_rate}"]
    on.kill_and_resume(_sft(on, on.folder, *own, "checkpoint.every_steps=4"), on.folder / "sft")
    return _exported(on.folder, _QUANTIZATION)


def deepspeed(preset: str, killed: bool, on: Harness) -> Figures:
    if killed:
        command = _sft(on, on.folder, f"deepspeed={preset}", "checkpoint.every_steps=4")
        on.kill_and_resume(command, on.folder / "sft")
    else:
        on.run(_sft(on, on.folder, f"deepspeed={preset}"))
    apart = _within(_ROUNDING, _losses(on.folder), _losses(_baseline(on)))
    return {"loss against none": apart, **_exported(on.folder)}


def fsdp(on: Harness) -> Figures:
    """It gathers the same fp32 weights that one device has, so only kernels may move a loss."""
    command = _sft(on, on.folder, "fsdp=true", "checkpoint.every_steps=4")
    on.kill_and_resume(command, on.folder / "sft")
    apart = _within(_KERNEL_NOISE, _losses(on.folder), _losses(_baseline(on)))
    return {"loss against none": apart, **_exported(on.folder)}


def fsdp_grpo(on: Harness) -> Figures:
    """The reference is the model with its adapters off, so the KL grows only if they train."""
    own = [f"rewards={__name__}:{even_tokens.__name__}", "max_steps=4", "beta=1e-6", "lora={}"]
    own += [f"learning_rate={3 * on.size.learning_rate}", "gradient_checkpointing=true"]
    every = ["fsdp=true", "engine=transformers", "precision=bf16", *(f"grpo.{x}" for x in own)]
    on.run(on.job("grpo", on.folder, every, "--stage=grpo"))
    first, *_, last = (line["kl"] for line in read_jsonl(on.folder / "grpo/metrics.jsonl"))
    require(last > 10 * abs(first), f"the KL went from {first} to {last}, so nothing was learnt")
    return {"KL from the start": last}


def async_grpo(on: Harness) -> Figures:
    """With a tool, the update runs in a thread of its own."""
    own = [f"rewards={__name__}:{even_tokens.__name__}", f"tools={__name__}:{echo.__name__}"]
    own += ["max_staleness=2", "max_steps=4", "beta=1e-6"]
    own += [f"learning_rate={on.size.learning_rate}"]
    every = ["engine=transformers", "precision=bf16", *(f"grpo.{x}" for x in own)]
    on.run(on.job("grpo", on.folder, every, "--stage=grpo"))
    first, *_, last = logged = read_jsonl(on.folder / "grpo/metrics.jsonl")
    gap, lag = first[f"{LOGPROB_GAP}/mean"], max(line["staleness/max"] for line in logged)
    require(gap < _LARGEST_GAP, f"the sampler's log-probabilities are off by {gap:.3f} on average")
    require(lag <= 2, f"a trajectory was {lag} steps old, where 2 are allowed")
    require(last["kl"] > 10 * abs(first["kl"]), "the KL did not grow, so nothing was learnt")
    return {"log-probability gap": gap, "staleness": lag}


def vllm_grpo(on: Harness) -> Figures:
    """Its audit runs on vLLM too."""
    settings = [*_on_vllm(on, "grpo"), "grpo.beta=1e-6", "checkpoint.every_steps=4"]
    on.kill_and_resume(on.job("grpo", on.folder, settings), on.folder / "grpo")
    require(bool(read_jsonl(on.folder / "audit/responses.jsonl")), "its audit has no responses")
    return _synced(on.folder / "grpo")


def vllm_ppo(on: Harness) -> Figures:
    settings = [*_on_vllm(on, "ppo"), "ppo.kl_coef=1e-6", "ppo.lora={}", "ppo.batch_size=32"]
    settings += [f"ppo.learning_rate={3 * on.size.learning_rate}"]
    settings += ["ppo.vllm_enable_sleep_mode=false"]
    on.run(on.job("ppo", on.folder, settings, "--stage=ppo"))
    return _synced(on.folder / "ppo")


def vllm_deepspeed(on: Harness) -> Figures:
    settings = [*_on_vllm(on, "grpo"), "grpo.beta=1e-6", "deepspeed=zero3"]
    on.run(on.job("grpo", on.folder, settings, "--stage=grpo"))
    return _synced(on.folder / "grpo")


def vllm_server(on: Harness) -> Figures:
    """NCCL needs a GPU at each end. With fewer, the weights go by disk."""
    port, gpus = reserve_port(), torch.cuda.device_count()
    serve = ["-m", "refine_core", "serve", str(on.model(on.size.causal)), f"--port={port}", "--"]
    serve += ["--logprobs-mode=processed_logprobs", "--max-model-len=1024"]
    serve += ["--gpu-memory-utilization=0.3"]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "REFINE_API_KEY": "", "VLLM_LOGGING_LEVEL": "WARNING"}
    if gpus > 1:
        serve += ['--weight-transfer-config={"backend": "nccl"}']
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[1]
    settings = [*_on_vllm(on, "grpo"), "grpo.beta=1e-6", "grpo.vllm_mode=server"]
    settings += [f"grpo.vllm_server_base_url=http://127.0.0.1:{port}"]
    with on.running(serve, **variables) as server:
        job = on.job("grpo", on.folder, settings, "--stage=grpo")
        printed = on.run(job, kill_if=lambda: server.poll() is not None)
        require(server.poll() is None, "the server ended")
    way = "over NCCL" if gpus > 1 else "from disk"
    require(way in printed, f"the weights did not reach the server {way}")
    return _synced(on.folder / "grpo")


def bench(on: Harness) -> Figures:
    """Several steps, since a GPU's first one also loads its kernels."""
    work = ["--steps=3"] if on.size.name == "real" else ["--rounds=1", "--new-tokens=4"]
    model = f"--model={on.model(on.size.causal)}"
    command = ["-m", "eval.benchmarks.speed", model, "--tuned-rounds=0", *work]
    printed = on.run(command, USE_HUB_KERNELS="NO")  # Else TRL's side needs the network.
    found = json.loads([line for line in printed.splitlines() if line.startswith("{")][-1])
    return {name: found[name] for name in ("speedup", "memory_ratio")}


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward on which a random model's answers differ."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def echo(text: str) -> str:
    """Say it again.

    Args:
        text: Anything.
    """
    return text


def _sft(on: Harness, output: Path, *settings: str) -> list[str]:
    own = [f"max_steps={_STEPS}", f"learning_rate={on.size.learning_rate}", "warmup_steps=2"]
    own += ["eval_size=4", "eval_samples=4", f"eval_steps={_STEPS}"]
    every = ["precision=bf16", *(f"sft.{setting}" for setting in own), *settings]
    return on.job("sft", output, every, "--stage=sft")


def _baseline(on: Harness) -> Path:
    """SFT in bf16, unbroken and without DeepSpeed. It runs once."""
    if not (run := on.shared / "baseline").exists():
        on.run(_sft(on, on.folder / "baseline"))
        shutil.move(on.folder / "baseline", run)
    return run


def _losses(run: Path) -> list[float]:
    return [line["loss"] for line in read_jsonl(run / "sft/metrics.jsonl")]


def _within(allowed: float, found: Sequence[float], expected: Sequence[float]) -> float:
    """Return the largest relative difference."""
    require(len(found) == len(expected), f"it logged {len(found)} steps, not {len(expected)}")
    shares = [abs(a / b - 1) for a, b in zip(found, expected, strict=True)]
    apart = math.nan if any(map(math.isnan, shares)) else max(shares)
    require(apart <= allowed, f"the losses differ by {apart:.2%}, where {allowed:.0%} is allowed")
    return apart


@torch.no_grad()
def _exported(run: Path, allowed: float = _KERNEL_NOISE) -> Figures:
    """In plain transformers on the CPU, the export must have the trainer's held-out loss."""
    folder, logged = run / "sft/model", read_jsonl(run / "sft/metrics.jsonl")
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat, total, tokens = load_chat(ModelSpec(str(folder))), 0.0, 0
    for row in read_jsonl(run / "sft/samples.jsonl"):
        turns: Any = [("user", row["question"]), ("assistant", row["reference"])]
        [(ids, labels)] = chat.labelled([{"role": role, "content": text} for role, text in turns])
        count = sum(label != IGNORED for label in labels)
        total += count * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        tokens += count
    trained = logged[-1]["eval_loss"]
    require(trained < 0.9 * logged[0]["loss"], "it learnt too little to tell from the base model")
    return {"export's loss against trained": _within(allowed, [total / tokens], [trained])}


def _on_vllm(on: Harness, method: str) -> list[str]:
    own = [f"rewards={__name__}:{even_tokens.__name__}", f"max_steps={_STEPS}"]
    own += [f"learning_rate={on.size.learning_rate}", "vllm_enable_sleep_mode=true"]
    return ["engine=vllm", "precision=bf16", *(f"{method}.{setting}" for setting in own)]


def _synced(stage: Path) -> Figures:
    """vLLM must agree with a policy that has moved too far for stale weights to."""
    logged = read_jsonl(stage / "metrics.jsonl")
    require(len(logged) == _STEPS, f"it logged {len(logged)} steps, not {_STEPS}")
    gap = max(line[f"{LOGPROB_GAP}/mean"] for line in logged)
    moved = max(line["kl"] for line in logged)
    require(gap < _LARGEST_GAP, f"vLLM's log-probabilities are off by {gap:.3f} on average")
    require(moved > _LEAST_KL, f"a KL of {moved:.4f} is too small to tell stale weights by")
    return {"log-probability gap": gap, "KL from the start": moved}


def _smoke_jobs(methods: Sequence[str]) -> list[Check]:
    return [Check(f"smoke job: {method}", partial(smoke_job, method)) for method in methods]


_TRAINERS = ("sft", "grpo", "ppo")
_METHODS = sorted({job.stem for job in ROOT.glob("jobs/smoke/*.yaml")} - {*_TRAINERS})

PARTS = {
    "gpu-path": probes.checks(),
    "trainers": _smoke_jobs(_TRAINERS),
    "methods": _smoke_jobs(_METHODS),
    "training": [
        Check("bf16", bf16),
        Check("kill and resume", resume),
        Check("export", export),
        Check("export with LoRA", export_lora),
        Check("QLoRA, killed", qlora, ["bitsandbytes"]),
        Check("asynchronous GRPO", async_grpo),
    ],
    "deepspeed": [
        Check("zero2", partial(deepspeed, "zero2", False), ["deepspeed"]),
        Check("zero3, killed", partial(deepspeed, "zero3", True), ["deepspeed"]),
        Check("zero3_offload", partial(deepspeed, "zero3_offload", False), ["deepspeed"]),
    ],
    "fsdp": [Check("SFT with FSDP2, killed", fsdp), Check("GRPO with FSDP2 and LoRA", fsdp_grpo)],
    "vllm": [Check("GRPO with sleep, killed; audit", vllm_grpo, ["vllm"])],
    "vllm-sync": [
        Check("PPO with LoRA, without sleep", vllm_ppo, ["vllm"]),
        Check("GRPO with zero3 and sleep", vllm_deepspeed, ["vllm", "deepspeed"]),
    ],
    "vllm-server": [Check("GRPO through a rollout server", vllm_server, ["vllm"])],
    "bench": [Check("a step beside TRL's", bench)],
}
