"""GRPO (Shao et al., arXiv 2402.03300) on TRL's trainer and loss, with our sampler and rewards."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset
from trl import GRPOConfig

from refine_core.config.training import Grpo, Training
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError
from refine_core.models import tiny
from refine_core.models.fast.packing import can_pack
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Reward
from refine_core.training.history import Evaluation
from refine_core.training.loop import train_and_export
from refine_core.training.monitor import Course
from refine_core.training.overrides import GrpoTrainer, PackedGrpoTrainer, starting_vllm
from refine_core.training.rollouts import GroupRoller
from refine_core.training.samplers import (
    OwnSampler,
    VllmSampler,
    longest_row,
    server_faults,
    server_patience,
    uses_vllm,
)
from refine_core.training.setup import Setup, data_order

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
    if spec.is_seq2seq:
        raise InputError(
            f"GRPO cannot train {context.job.model}, an encoder-decoder model. "
            "Use a causal one, or `method: ppo`."
        )
    setup = Setup(context, spec, settings)
    if not held:
        problems, held = hold_out(problems, settings.eval_size, context.job.seed, prompt_of)
    setup.require_same(len(problems))
    trainer, roller = build_trainer(setup, problems, reward, settings, held)

    def evaluate() -> Evaluation:
        return roller.evaluate(held, trainer, trainer.state)

    course = Course(settings.num_iterations, rewards=roller.reward_watch)
    with server_faults(trainer.args):
        result = train_and_export(setup, trainer, evaluate if held else None, course)
    return {"problems": len(problems), "held_out": len(held), **result}


def build_trainer(
    setup: Setup,
    problems: Sequence[Problem],
    reward: Reward,
    settings: Grpo,
    held: Sequence[Problem] = (),
) -> tuple[Any, GroupRoller]:
    """TRL sees only the problems' numbers as its prompts; `Roller` does the rest."""
    seed, chat = setup.context.job.seed, setup.chat
    prompts_per_batch = settings.batch_size // settings.num_generations
    steps = settings.steps_for(len(problems), prompts_per_batch / settings.num_iterations)
    batches = math.ceil(steps / settings.num_iterations)
    order = data_order(len(problems), batches * prompts_per_batch, seed)
    arguments = setup.arguments(
        GRPOConfig,
        steps,
        **settings.model_dump(include=Grpo.model_fields.keys() - Training.model_fields.keys()),
        reward_weights=list(reward.weights.values()),
        use_vllm=uses_vllm(setup, settings),
        vllm_server_timeout=server_patience(),
        # TRL's default multiplies the gaps of all tokens, which leaves a long answer no weight.
        vllm_importance_sampling_mode="token_truncate",
        shuffle_dataset=False,
        disable_dropout=True,
        # TRL would spread a reference model over all GPUs that it sees.
        model_init_kwargs={"device_map": None},
    )
    model = setup.load_trainable()
    arguments.vllm_max_model_length = longest_row(model.config, chat, [*problems, *held], settings)
    if settings.beta and not settings.lora and not model.config.name_or_path:
        # TRL loads its reference from where the model came from, and a `tiny:` one has no files.
        model.config.name_or_path = setup.drafts / f"reference-{setup.context.ranks.rank}"
        tiny.save_causal(model.config.name_or_path)
    sampler = (
        VllmSampler(setup, settings) if arguments.use_vllm else OwnSampler(setup, model, settings)
    )
    roller = GroupRoller(setup, sampler, reward, settings, problems)
    with server_faults(arguments), starting_vllm(setup.spec):
        trainer = (PackedGrpoTrainer if can_pack(model) else GrpoTrainer)(
            model=model,
            args=arguments,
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
