"""GRPO (Shao et al., arXiv 2402.03300) on TRL's trainer and loss, with our sampler and rewards."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.inference.chat import Chat
from refine_core.inference.decoding import room
from refine_core.inference.local import LocalGenerator
from refine_core.inference.models import ModelSpec, load_chat
from refine_core.stages import Context, Summary
from refine_core.training import common
from refine_core.training.monitor import Evaluation, Monitor
from refine_core.training.rewards import Reward
from refine_core.training.rollouts import Roller
from refine_core.training.settings import Grpo, Training

# TRL would print a whole row for each unscored completion; `Roller` counts them instead.
logging.getLogger("trl.trainer.grpo_trainer").setLevel(logging.ERROR)
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")


def train_grpo(
    context: Context[Any],
    spec: ModelSpec,
    problems: Sequence[Problem],
    reward: Reward,
    settings: Grpo,
    held: Sequence[Problem] = (),
) -> Summary:
    """Train, and export to the stage's `model/`. Without `held`, some problems are held out."""
    chat = load_chat(spec)
    if not held:
        problems, held = hold_out(problems, settings.eval_size, context.job.seed, prompt_of)
    trainer, roller = build_trainer(context, spec, chat, problems, reward, settings)
    # Fails now, and not hours in, if a prompt leaves no room for an answer.
    room(trainer.model, max(len(chat.encode(chat.render(p.prompt))) for p in [*problems, *held]))

    def evaluate() -> Evaluation:
        return roller.evaluate(held, trainer.state)

    steps, stride = trainer.args.max_steps, settings.num_iterations
    monitor = Monitor(context, settings, steps, evaluate if held else None, stride)
    result = common.train_and_export(context, trainer, monitor, chat)
    return {"problems": len(problems), "held_out": len(held), **result}


def build_trainer(
    context: Context[Any],
    spec: ModelSpec,
    chat: Chat,
    problems: Sequence[Problem],
    reward: Reward,
    settings: Grpo,
) -> tuple[Any, Roller]:
    """TRL sees only the problems' numbers as its prompts; `Roller` does the rest."""
    seed, prompts_per_batch = context.job.seed, settings.batch_size // settings.num_generations
    steps = settings.steps_for(len(problems), prompts_per_batch / settings.num_iterations)
    batches = math.ceil(steps / settings.num_iterations)
    order = common.data_order(len(problems), batches * prompts_per_batch, seed)
    model = common.load_trainable(context, spec, chat, settings)
    arguments = common.trainer_arguments(context, spec, settings, steps)
    if settings.beta and not settings.lora and not model.config.name_or_path:
        # TRL loads its reference from where the model came from, and a `tiny:` one has no files.
        model.config.name_or_path = Path(arguments["output_dir"]) / "reference"
        model.save_pretrained(model.config.name_or_path)
    generator = LocalGenerator(model, chat, settings.batch_size)
    roller = Roller(generator, spec, reward, settings, seed)
    own_keys = Grpo.model_fields.keys() - Training.model_fields.keys()
    trainer = GRPOTrainer(
        model=model,
        args=GRPOConfig(
            **arguments,
            **settings.model_dump(include=own_keys),
            reward_weights=list(reward.weights.values()),
            shuffle_dataset=False,
            disable_dropout=True,
        ),
        reward_funcs=[_part(name, logs=i == 0) for i, name in enumerate(reward.weights)],
        train_dataset=Dataset.from_dict({"prompt": [str(row) for row in order]}),
        processing_class=chat.tokenizer,
        rollout_func=lambda rows, trainer: roller.for_training(
            [problems[int(row)] for row in rows], trainer
        ),
    )
    return trainer, roller


def _part(name: str, logs: bool) -> Callable[..., list[float | None]]:
    """A TRL reward function that hands on one part of what the rollout has already scored."""

    def read(parts: list[Any], metrics: list[Any], log_metric: Any, **_: Any) -> list[float | None]:
        for metric, value in metrics[0].items() if logs else ():
            log_metric(metric, value)
        return [scored[name] for scored in parts]

    read.__name__ = name
    return read
