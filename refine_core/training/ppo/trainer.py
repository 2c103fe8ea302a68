"""PPO's steps: sample, score, and then update for some epochs."""

import json
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast

from transformers import TrainerState

from refine_core.config.training import Ppo
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.generation.decoding import Sampled
from refine_core.models.labels import Labelled
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.value_head import KeptHead
from refine_core.rollouts.rewards import Reward
from refine_core.telemetry.progress import Progress
from refine_core.training import samplers
from refine_core.training.best import Best
from refine_core.training.history import Evaluation
from refine_core.training.loop import train_and_export
from refine_core.training.monitor import Course, Stateful
from refine_core.training.objective import Objective, Row
from refine_core.training.overrides import attach_vllm, starting_vllm
from refine_core.training.ppo.experience import (
    Experience,
    Reference,
    Traced,
    TracingSampler,
    experiences,
)
from refine_core.training.ppo.maths import Normalization
from refine_core.training.ppo.policy import Policy
from refine_core.training.rollouts import Rolled, Roller
from refine_core.training.setup import Setup, data_order
from refine_core.training.steps import Step, StepTrainer

Kind = Literal["ppo", "lesson", "both"]
_NORMALIZATION = "normalization.json"


@dataclass(frozen=True)
class Lessons:
    """Supervised losses on what the model has sampled, in steps of their own or beside PPO's."""

    kind_of: Callable[[int], Kind] = lambda step: "ppo"
    weights: Mapping[str, float] = field(default_factory=dict)
    targets: Callable[[Problem, Sampled], Mapping[str, Labelled]] = lambda problem, sample: {}


def train_ppo(
    context: Context[Any], spec: ModelSpec, problems: Sequence[Problem], reward: Reward, how: Ppo
) -> Summary:
    """Train, and export to the stage's `model/`."""
    problems, held = hold_out(problems, how.eval_size, context.job.seed, prompt_of)
    run = PpoRun(Setup(context, spec, how), how, problems, held, lambda _: reward)

    def evaluate() -> Evaluation:
        return run.roller.evaluate(held, run.trainer, run.state)

    return run.train(evaluate if held else None)


class PpoRun:
    """`reward_of` gets the run itself, for a reward that asks its model or its reference."""

    def __init__(
        self,
        setup: Setup,
        how: Ppo,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        reward_of: Callable[["PpoRun"], Reward],
        lessons: Lessons | None = None,
        needs_reference: bool = False,
    ) -> None:
        self._setup, self._how, self._lessons = setup, how, lessons or Lessons()
        self._problems, self._held, self._seed = problems, len(held), setup.context.job.seed
        self.steps = how.steps_for(len(problems), how.batch_size)
        self._order = data_order(len(problems), self.steps * how.batch_size, self._seed)
        self._normalization: Normalization | None = None
        setup.require_same(len(problems))
        on_vllm = samplers.uses_vllm(setup, how)
        # Whole on each rank, since it loads before the trainer's ZeRO-3 could shard it.
        is_copied = (how.kl_coef or needs_reference) and not how.lora
        copy = load_model(setup.spec, setup.chat).requires_grad_(False) if is_copied else None
        updates = [self._epochs(step) * how.num_mini_batches for step in range(self.steps)]
        self.trainer = StepTrainer(setup, updates, self._prepare, self._objective)
        model: Any = self.trainer.model
        policy = Policy.of(model, how)
        longest = samplers.longest_row(model.config, setup.chat, [*problems, *held], how)
        self.reference = Reference(model, copy)
        inner = (
            self._vllm(longest)
            if on_vllm
            else samplers.OwnSampler(setup, model, how, policy.min_tokens)
        )
        self._sampler = TracingSampler(
            inner, setup, policy, self.reference if how.kl_coef else None
        )
        self.roller = Roller(setup, self._sampler, reward_of(self), how, problems)

    @property
    def state(self) -> TrainerState:
        """For rewards, in steps and not in updates."""
        return TrainerState(global_step=self.trainer.steps_done, max_steps=self.steps)

    def train(
        self,
        evaluate: Callable[[], Evaluation] | None,
        checks: Collection[int] = (),
        best: Best | None = None,
    ) -> Summary:
        setup, trainer = self._setup, self.trainer
        kept: list[Stateful] = [self, *([best] if best else [])]
        if self._how.lora and not setup.zero:
            kept.append(KeptHead(trainer.model, setup.rank_group.ranks.leads))
        with samplers.server_faults(self._how):
            course = Course(
                ends=trainer.ends, checks=checks, kept=kept, rewards=self.roller.reward_watch
            )
            result = train_and_export(setup, trainer, evaluate, course, best)
        if self._how.normalization_samples and (scale := self._normalization):
            result |= {"reward_gain": scale.gain, "reward_bias": scale.bias}
        return {"problems": len(self._problems), "held_out": self._held, **result}

    def save(self, folder: Path) -> None:
        if self._setup.rank_group.ranks.leads:
            scale = self._normalization
            (folder / _NORMALIZATION).write_text(json.dumps(scale and asdict(scale)))

    def load(self, folder: Path) -> None:
        if stored := json.loads((folder / _NORMALIZATION).read_bytes()):
            self._normalization = Normalization(**stored)

    def _objective(self, model: Any) -> Objective:
        return Objective(self._lessons.weights, (Policy.of(model, self._how), self._how))

    def _epochs(self, step: int) -> int:
        return 1 if self._lessons.kind_of(step) == "lesson" else self._how.num_ppo_epochs

    def _prepare(self, step: int) -> Step:
        how, kind = self._how, self._lessons.kind_of(step)
        self._normalization = self._normalization or self._normalize()
        chosen = self._order[step * how.batch_size : (step + 1) * how.batch_size]
        problems = [self._problems[row] for row in chosen]
        self._sampler.traces = reinforces = kind != "lesson"
        rolled = self.roller.roll(problems, step + 1, self.trainer, self.state, reinforces)
        self._sampler.traces = False
        made, figures = self._learn_from(rolled, self._normalization) if reinforces else ({}, {})
        figures["completions/mean_length"] = fmean(len(sample.ids) for sample in rolled.samples)
        rows = [
            Row({} if kind == "ppo" else self._lessons.targets(*pair), made.get(i))
            for i, pair in enumerate(zip(problems, rolled.samples, strict=True))
        ]
        rng, size = random.Random(f"{self._seed}/{step}"), how.update_size
        epochs = (rng.sample(rows, len(rows)) for _ in range(self._epochs(step)))
        return Step([e[i : i + size] for e in epochs for i in range(0, len(rows), size)], figures)

    def _learn_from(
        self, rolled: Rolled, normalize: Normalization
    ) -> tuple[dict[int, Experience], dict[str, float | None]]:
        """Unscored completions stay out of every statistic, and of the loss."""
        self.roller.watch(rolled, self.state)
        rewards = {i: x for i, x in enumerate(self.roller.totals(rolled)) if x is not None}
        figures = self.roller.figures(rolled)
        if not rewards:
            return {}, figures
        made, more = experiences(
            [rolled.prompts[i] for i in rewards],
            [cast(Traced, rolled.samples[i]) for i in rewards],
            [*map(normalize, rewards.values())],
            self._how,
        )
        return dict(zip(rewards, made, strict=True)), figures | more

    def _normalize(self) -> Normalization:
        """From one completion each of a sample of the problems, before the first update."""
        count, size = (
            min(self._how.normalization_samples, len(self._problems)),
            self._how.batch_size,
        )
        problems, totals = random.Random(self._seed).sample(self._problems, count), []
        title = f"{self._setup.context.stage} rewards measured" if count else None
        with Progress(title, count) as progress:
            for start in range(0, count, size):
                part = problems[start : start + size]
                rolled = self.roller.roll(part, -1 - start // size, self.trainer, self.state)
                totals += self.roller.totals(rolled)
                progress.advance(len(part))
        return Normalization.of([total for total in totals if total is not None])

    def _vllm(self, longest: int) -> samplers.VllmSampler:
        how = self._how
        with samplers.server_faults(how), starting_vllm(self._setup.spec):
            attach_vllm(
                self.trainer,
                mode=how.vllm_mode,
                server_base_url=how.vllm_server_base_url,
                server_timeout=samplers.server_patience(),
                gpu_memory_utilization=how.vllm_gpu_memory_utilization,
                enable_sleep_mode=how.vllm_enable_sleep_mode,
                max_model_length=longest,
                max_num_seqs=how.batch_size // self._setup.rank_group.ranks.count,
                trust_remote_code=self._setup.spec.trust_remote_code,
            )
        return samplers.VllmSampler(self._setup, how, how.min_completion_length)
