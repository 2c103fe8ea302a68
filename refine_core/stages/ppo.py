"""PPO with a value head, for causal and encoder-decoder models."""

from collections.abc import Sequence
from typing import Any

from refine_core.config.training import Ppo
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.models.loading import ModelSpec, load_model
from refine_core.rollouts.rewards import Reward
from refine_core.training.algorithms.ppo import Policy, PpoLoss
from refine_core.training.algorithms.supervised import Supervised
from refine_core.training.evaluation import Evaluator
from refine_core.training.setup import Reference, Setup
from refine_core.training.sources.ppo import AuxiliaryTask, PpoSource
from refine_core.training.trainer import train


def train_ppo(
    context: Context[Any],
    spec: ModelSpec,
    problems: Sequence[Problem],
    reward: Reward,
    settings: Ppo,
    held: Sequence[Problem] | None = None,
) -> Summary:
    """Train, and export to the stage's `model/`. Without `held`, some problems are held out."""
    if held is None:
        problems, held = hold_out(problems, settings.eval_size, context.job.seed, prompt_of)
    return PpoRun(Setup(context, spec, settings), settings, problems, held).train(reward)


class PpoRun:
    """In two steps, for a method whose reward or evaluation runs the model or its `reference`."""

    def __init__(
        self,
        setup: Setup,
        how: Ppo,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        auxiliary: AuxiliaryTask | None = None,
        needs_reference: bool = False,
    ) -> None:
        self._setup, self._how, self._problems, self._held = setup, how, problems, held
        self._auxiliary = auxiliary or AuxiliaryTask()
        setup.require_same(len(problems))
        steps = range(how.steps_for(len(problems), how.batch_size))
        updates = [self._auxiliary.epochs(step, how) * how.num_mini_batches for step in steps]
        setup.prepare(updates, value_head=True)
        # Whole on each rank, since the ranks run it for different numbers of passes.
        is_copied = (how.kl_coef or needs_reference) and not how.lora
        copy = load_model(setup.spec, setup.chat).requires_grad_(False) if is_copied else None
        self.reference = Reference(setup.model, copy)

    def train(
        self, reward: Reward, evaluator: Evaluator | None = None, reward_runs_policy: bool = False
    ) -> Summary:
        """By default, an evaluation measures the reward on the held-out problems."""
        setup, how, held, task = self._setup, self._how, self._held, self._auxiliary
        source = PpoSource(
            setup, how, self._problems, held, reward, self.reference, task, reward_runs_policy
        )
        algorithm = PpoLoss(how, Policy.of(setup.model, how), Supervised(task.weights))
        evaluator = (evaluator or Evaluator(source.evaluate)) if held else None
        result = train(setup, source, algorithm, evaluator)
        if how.normalization_samples and (scale := source.normalization):
            result |= {"reward_gain": scale.gain, "reward_bias": scale.bias}
        return {"problems": len(self._problems), "held_out": len(held), **result}
