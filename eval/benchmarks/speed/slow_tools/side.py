"""One training of the case, in a process of its own: the first SFT, or either side's GRPO."""

import time
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from eval.benchmarks.speed.processes import serve
from eval.benchmarks.speed.slow_tools.task import Rooms, Task, demonstrations
from eval.benchmarks.speed.trainers import our_stage
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.play import play
from refine_core.rollouts.players import TokenPlayer
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.builders import listed_rewards
from refine_core.stages.grpo import train_grpo
from refine_core.stages.sft import train_sft
from refine_core.storage.files import read_jsonl
from refine_core.training import trainer

_ENVIRONMENT = f"{Rooms.__module__}:Rooms"
_EVALUATION_BATCH = 64


def teach(task: Task, order: Any) -> dict[str, Any]:
    """Teach the form of the calls, and export the model into the order's folder."""
    how = {"environment": _ENVIRONMENT, "max_steps": task.sft_steps, "batch_size": 4}
    how |= {"learning_rate": 3e-3, "warmup_steps": 0.05, "eval_size": 0}
    context, spec, settings = our_stage("sft", order, order["folder"], how)
    train_sft(context, spec, demonstrations(), settings)
    return {"model": str(context.folder / "model")}


def held_out_reward(task: Task, spec: ModelSpec, settings: Any, seed: int) -> float:
    """The mean over episodes that are sampled as in training."""
    toolbox, problems = Toolbox.of(settings), task.held_out_problems()
    episodes = toolbox.start(problems, range(len(problems)), seed)
    player = TokenPlayer(LocalGenerator.load(spec, _EVALUATION_BATCH), logprobs=False)
    sampling = Sampling(settings.max_completion_length, settings.temperature, seed=seed)
    play(episodes, player, toolbox, sampling)
    return fmean(each.environment.get_reward() for each in episodes)


def learn(task: Task, order: Any, folder: str) -> dict[str, Any]:
    """Time GRPO from the start of its first step to the end of its last."""
    how = {"environment": _ENVIRONMENT, "max_turns": 3, "max_completion_length": 160}
    how |= {"temperature": task.temperature}
    how |= {"batch_size": task.prompts * task.samples, "num_generations": task.samples}
    how |= {"per_device_train_batch_size": task.samples, "max_steps": task.steps, "eval_size": 0}
    how |= {"learning_rate": task.learning_rate, "lr_scheduler_type": "constant_with_warmup"}
    context, spec, settings = our_stage("grpo", order, folder, how)
    before = held_out_reward(task, spec, settings, order["seed"])
    train_step, times = trainer.train_step, []

    def timed(*given: Any) -> Any:
        times.append(time.perf_counter())
        metrics = train_step(*given)
        times.append(time.perf_counter())
        return metrics

    with patch.object(trainer, "train_step", timed):
        reward = listed_rewards(context.job, "grpo", settings)
        train_grpo(context, spec, task.training_problems(), reward, settings)
    trained = ModelSpec.of(context.job, str(context.folder / "model"))
    lines = [*read_jsonl(context.folder / "metrics.jsonl")]
    return {
        "seconds": times[-1] - times[0],
        "reward_before": before,
        "reward_after": held_out_reward(task, trained, settings, order["seed"]),
        "training_rewards": [round(line["reward"], 3) for line in lines],
        **_logged(lines),
    }


def _logged(lines: list[dict[str, Any]]) -> dict[str, float]:
    """What the trainer says of its own run."""
    totals: dict[str, Any] = {"tools/turns": fmean, "tools/call_frequency": fmean}
    totals |= {"staleness/mean": fmean, "staleness/max": max, "idle_time": sum}
    return {
        name: total(line[name] for line in lines)
        for name, total in totals.items()
        if name in lines[0]
    }


def measure(order: Any) -> dict[str, Any]:
    task = Task(**order["task"])
    if order["side"] == "sft":
        return teach(task, order)
    with TemporaryDirectory() as folder:
        return learn(task, order, folder)


if __name__ == "__main__":
    serve(measure)
