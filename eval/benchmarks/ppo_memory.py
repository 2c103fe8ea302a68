"""The peak memory of Crystal's PPO steps with two stored models, with one, and with the usual four.

    python -m eval.benchmarks.ppo_memory [--model google/flan-t5-base] [--steps 2]

Each runs the same stage in a process of its own. `four` adds what usual PPO has: a critic that is a
whole trained model, and a frozen reward model. Memory is the process's peak resident size, and on a
GPU also the most that torch has allocated.
"""

import json
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any
from unittest.mock import patch

import typer

from refine_core.context import Context
from refine_core.data.layouts.problems import read_choices
from refine_core.data.sources import load_splits
from refine_core.runs.jobs.loading import parse_job
from refine_core.storage.workspace import Workspace

VARIANTS = {"four": "four models", "two": "two models", "lora": "one model, with LoRA"}


def measure(variant: str, model: str, steps: int, batch_size: int) -> dict[str, float]:
    import torch

    from refine_core.methods.crystal.feedback import train_feedback
    from refine_core.models.loading import ModelSpec

    how = {"max_steps": steps, "schedule": "ppo_only", "normalization_samples": 0}
    how |= {"batch_size": batch_size, "lora": {} if variant == "lora" else None}
    values = {"name": "benchmark", "method": "crystal", "model": model, "ppo": how}
    job: Any = parse_job(values | {"data": {"train": "builtin:choices"}}, "the benchmark")
    spec, questions = ModelSpec.of(job, model), load_splits(job.data, read_choices, 0).train
    with TemporaryDirectory() as folder, ExitStack() as stack:
        stack.enter_context(patch("refine_core.training.trainer.export_model"))
        if variant == "four":
            _add_usual_models(stack, spec)
        Path(folder, "ppo").mkdir()
        started = time.perf_counter()
        train_feedback(Context(job, Workspace.at(folder), "ppo"), spec, questions, [])
    return {
        "seconds": time.perf_counter() - started,
        "host_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "gpu_gb": torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0,
    }


def _add_usual_models(stack: ExitStack, spec: Any) -> None:
    import torch

    from refine_core.generation.loading import load_chat
    from refine_core.methods.crystal.reasoner import score_choices
    from refine_core.models.loading import load_model
    from refine_core.models.logprobs import labelled_output
    from refine_core.models.value_head import Valued

    chat = load_chat(spec)
    rewarder = load_model(spec, chat)

    def add_critic(model: Any) -> None:
        model.critic = critic = load_model(spec, chat, torch.float32)
        critic.set_output_embeddings(torch.nn.Linear(critic.config.hidden_size, 1).to(model.device))

    def with_critic(model: Any, *rows: Any) -> Any:
        output = labelled_output(model, *rows)
        if not hasattr(model, "critic"):  # The reference.
            return output
        return Valued(
            output.logits, None, labelled_output(model.critic, *rows).logits[..., 0].float()
        )

    for target, stand_in in {
        "training.setup.add_value_head": add_critic,
        "training.algorithms.ppo.labelled_output": with_critic,
        "methods.crystal.feedback.score_choices": lambda _, *rest: score_choices(rewarder, *rest),
    }.items():
        stack.enter_context(patch(f"refine_core.{target}", stand_in))


def main(
    model: str = "google/flan-t5-base",
    steps: Annotated[int, typer.Option(min=2, help="The optimiser has no state in the first.")] = 2,
    batch_size: int = 8,
    only: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    if only:
        print(json.dumps(measure(only, model, steps, batch_size)))
        return
    for variant, title in VARIANTS.items():
        flags = [f"--model={model}", f"--steps={steps}", f"--batch-size={batch_size}"]
        command = [sys.executable, "-m", "eval.benchmarks.ppo_memory", *flags, f"--only={variant}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        found = json.loads(done.stdout.splitlines()[-1])
        print(f"{title:22}", *(f"{name} {value:.2f}" for name, value in found.items()), flush=True)


if __name__ == "__main__":
    typer.run(main)
