"""GRPO: reinforcement learning on how each completion does beside the others of its prompt."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from refine_core.config.training import Grpo
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.logprobs import aux_loss_weight, probe_logits
from refine_core.rollouts.rewards import Reward
from refine_core.training.algorithms.grpo import GrpoLoss
from refine_core.training.evaluation import Evaluator
from refine_core.training.setup import Reference, Setup
from refine_core.training.sources.async_grpo import AsyncGrpoSource
from refine_core.training.sources.grpo import GrpoSource
from refine_core.training.trainer import train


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
    steps = settings.steps_for(len(problems), settings.prompts_per_batch / settings.num_iterations)
    setup.prepare([1] * steps)
    reference = _reference(setup) if settings.beta else None
    kind = AsyncGrpoSource if settings.max_staleness else GrpoSource
    with closing(kind(setup, settings, steps, problems, held, reward, reference)) as source:
        algorithm = GrpoLoss(settings, not source.is_exact, aux_loss_weight(setup.model))
        result = train(setup, source, algorithm, Evaluator(source.evaluate) if held else None)
    return {"problems": len(problems), "held_out": len(held), **result}


def _reference(setup: Setup) -> Reference:
    """A copy has the trained model's dtype, so that the KL starts at 0."""
    if setup.settings.lora:
        return Reference(setup.model, None)
    copy = setup.backend.frozen(partial(load_model, setup.spec, setup.chat, setup.model.dtype))
    with setup.spec.autocast():
        probe_logits(copy)
    return Reference(setup.model, copy)
