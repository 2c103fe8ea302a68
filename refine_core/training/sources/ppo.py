"""PPO's batches: sample, score, and then some epochs of mini-batches."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from refine_core.config.training import Ppo
from refine_core.data.records import Problem
from refine_core.models.labels import Labelled
from refine_core.rollouts.rewards import Reward
from refine_core.rollouts.trajectory import Trajectory
from refine_core.telemetry import meter
from refine_core.telemetry.progress import Progress
from refine_core.training.algorithms.ppo import (
    SAMPLED,
    Estimates,
    Experience,
    Policy,
    PpoRow,
    experiences,
)
from refine_core.training.algorithms.ppo_maths import Normalization
from refine_core.training.algorithms.supervised import count_labels
from refine_core.training.setup import Reference, Setup
from refine_core.training.sources.base import Batch, Update, by_length, chunks, shuffled_batches
from refine_core.training.sources.online import OnlineSource

StepKind = Literal["ppo", "supervised", "both"]
_NORMALIZATION = "normalization.json"


@dataclass(frozen=True)
class AuxiliaryTask:
    """Supervised losses on what the model has sampled, in steps of their own or beside PPO's."""

    kind_of: Callable[[int], StepKind] = lambda step: "ppo"
    weights: Mapping[str, float] = field(default_factory=dict)
    targets: Callable[[Trajectory], Mapping[str, Labelled]] = lambda trajectory: {}

    def epochs(self, step: int, how: Ppo) -> int:
        return 1 if self.kind_of(step) == "supervised" else how.num_ppo_epochs


class PpoSource(OnlineSource[PpoRow]):
    def __init__(
        self,
        setup: Setup,
        how: Ppo,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        reward: Reward,
        reference: Reference,
        auxiliary: AuxiliaryTask,
        reward_runs_policy: bool,
    ) -> None:
        least = how.min_completion_length
        super().__init__(setup, how, problems, held, reward, least, reward_runs_policy)
        self._how, self._reference, self._auxiliary = how, reference, auxiliary
        self._seed = setup.context.job.seed
        self.steps = how.steps_for(len(problems), how.batch_size)
        self._prompts = shuffled_batches(problems, self.steps, how.batch_size, self._seed)
        self.normalization: Normalization | None = None
        if any(auxiliary.kind_of(step) != "ppo" for step in range(self.steps)):
            self.signal_watch.note_signal()

    def next_batch(self, step: int) -> Batch[PpoRow]:
        how, kind, problems = self._how, self._auxiliary.kind_of(step), self._prompts[step]
        self.normalization = self.normalization or self._normalize(step)
        made: dict[int, Experience] = {}
        if kind == "supervised":
            collected = self.collector.collect(problems, step + 1, self.state(step), scored=False)
            metrics = collected.lengths()
        else:
            collected = self.collect(problems, step)
            made, figures = self._experiences(collected.trajectories, self.normalization)
            metrics = collected.lengths() | collected.means() | collected.spreads() | figures
            self.signal_watch.observe(collected.trajectories)
        rows = [
            PpoRow(
                ({SAMPLED: each.labelled} if i in made else {})
                | ({} if kind == "ppo" else {**self._auxiliary.targets(each)}),
                experience=made.get(i),
            )
            for i, each in enumerate(collected.trajectories)
        ]
        rng = random.Random(f"{self._seed}/{step}")
        epochs = [rng.sample(rows, len(rows)) for _ in range(self._auxiliary.epochs(step, how))]
        updates = [
            Update(by_length(own, self.setup.micro_batch), count_labels(own))
            for epoch in epochs
            for own in chunks(epoch, how.update_size)
        ]
        return Batch(updates, metrics)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.setup.context.ranks.leads:
            scale = self.normalization
            (folder / _NORMALIZATION).write_text(json.dumps(scale and asdict(scale)))

    def load(self, folder: Path) -> None:
        super().load(folder)
        if stored := json.loads((folder / _NORMALIZATION).read_bytes()):
            self.normalization = Normalization(**stored)

    def _experiences(
        self, trajectories: Sequence[Trajectory], normalize: Normalization
    ) -> tuple[dict[int, Experience], dict[str, float]]:
        """Unscored completions stay out of every statistic, and of the loss."""
        rewards = {i: t.reward for i, t in enumerate(trajectories) if t.reward is not None}
        if not (scored := [trajectories[i] for i in rewards]):
            return {}, {}
        with meter.phase("sample"), self.setup.inference():
            estimates = self.setup.rank_group.split(self._estimate, scored)
        normalized = [*map(normalize, rewards.values())]
        made, figures = experiences(scored, estimates, normalized, self._how)
        return dict(zip(rewards, made, strict=True)), figures

    def _estimate(self, trajectories: Sequence[Trajectory]) -> list[Estimates]:
        """The local sampler has already given the trained model's part."""
        policy, size = Policy.of(self.setup.model, self._how), self.setup.micro_batch
        rows = [each.labelled for each in trajectories]
        own = [(each.logprobs, each.values) for each in trajectories]
        if not all(each.values for each in trajectories):
            own = policy.score(self.setup.model, rows, size)
        before = own
        if self._how.kl_coef:
            with self._reference() as model:
                before = policy.score(model, rows, size)
        return [Estimates(*now, then) for now, (then, _) in zip(own, before, strict=True)]

    def _normalize(self, step: int) -> Normalization:
        """From one completion each of a sample of the problems, before the first update."""
        count, rewards = min(self._how.normalization_samples, len(self.problems)), []
        parts = chunks(random.Random(self._seed).sample(self.problems, count), self._how.batch_size)
        title = f"{self.setup.context.stage} rewards measured" if count else None
        with Progress(title, count) as progress:
            for number, part in enumerate(parts):
                found = self.collector.collect(part, -1 - number, self.state(step))
                rewards += [t.reward for t in found.trajectories if t.reward is not None]
                progress.advance(len(part))
        return Normalization.of(rewards)
