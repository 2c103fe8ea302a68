"""One side's training up to the target, in a process of its own: ours, or stock TRL's."""

from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from transformers import TrainerCallback

from eval.benchmarks.speed.processes import serve
from eval.benchmarks.speed.time_to_reward.checks import Checks, Finished, GreedyAccuracy
from eval.benchmarks.speed.time_to_reward.task import Task, reward
from eval.benchmarks.speed.trainers import our_stage, trl_parts, trl_settings
from refine_core.training.sources.base import DataOrder


def _shared_settings(task: Task) -> dict[str, Any]:
    return {
        "max_steps": task.step_cap,
        "per_device_train_batch_size": task.rows_per_pass,
        "num_generations": task.samples,
        "max_completion_length": task.new_tokens,
        "temperature": task.temperature,
        "scale_rewards": "none",
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": 0,
    }


def run_ours(task: Task, order: Any, folder: str, checks: Checks) -> None:
    from refine_core.rollouts.rewards import WeightedRewards
    from refine_core.stages.grpo import train_grpo
    from refine_core.training import trainer

    how = _shared_settings(task) | {"batch_size": task.prompts * task.samples, "eval_size": 0}
    # Without a signal, it is to miss the target as TRL would, and not to fail.
    how |= {"rewards": f"{reward.__module__}:reward", "require_signal": False}
    context, spec, settings = our_stage("grpo", order, folder, how)
    train_step = trainer.train_step

    def checked(step: int, setup: Any, *rest: Any) -> Any:
        checks.before_step()
        metrics = train_step(step, setup, *rest)
        checks.after_step(setup.model)
        return metrics

    problems = task.training_problems(order["seed"])
    with patch.object(trainer, "train_step", checked):
        train_grpo(context, spec, problems, WeightedRewards(settings.rewards), settings)


def run_trl(task: Task, order: Any, folder: str, checks: Checks) -> None:
    """It reads the problems in the order in which we do."""
    from trl import GRPOConfig, GRPOTrainer

    class Checked(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            checks.before_step()

        def on_step_end(self, *_: Any, **named: Any) -> None:
            checks.after_step(named["model"])

    how = _shared_settings(task) | {"seed": order["seed"], "shuffle_dataset": False}
    config = GRPOConfig(**trl_settings(order, folder, how, task.prompts * task.samples))
    problems = task.training_problems(order["seed"])
    ordered = DataOrder(problems, order["seed"]).read(0, task.prompts * task.step_cap)
    parts = trl_parts(order["model"])
    parts["train_dataset"] = Dataset.from_list(
        [{"prompt": p.prompt, "gold": p.gold} for p in ordered]
    )
    GRPOTrainer(args=config, reward_funcs=reward, callbacks=[Checked()], **parts).train()


def measure(order: Any) -> dict[str, Any]:
    task = Task(**order["task"])
    checks = Checks(task, order["last_step"], GreedyAccuracy(task, order))
    with TemporaryDirectory() as folder, suppress(Finished):
        {"ours": run_ours, "trl": run_trl}[order["side"]](task, order, folder, checks)
    return checks.findings()


if __name__ == "__main__":
    serve(measure)
