"""Distillation's batches: the student's completions, and any share of the teacher's answers."""

import logging
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import torch

from refine_core.config.distill import Distill
from refine_core.config.environment import SERVER_PATIENCE, seconds
from refine_core.data.records import Problem
from refine_core.distributed import Interrupted
from refine_core.errors import InputError, TransientError
from refine_core.retries import retry
from refine_core.rollouts.collector import EVALUATION, Collected
from refine_core.rollouts.rewards import Rollouts, Scores
from refine_core.rollouts.teacher import Completed, Paired, Teacher
from refine_core.rollouts.trajectory import Trajectory
from refine_core.telemetry import life, meter
from refine_core.telemetry.progress import duration
from refine_core.training.algorithms.distill import DistillLoss, Divergence
from refine_core.training.evaluation import Evaluation
from refine_core.training.logs.history import summed
from refine_core.training.setup import Setup
from refine_core.training.sources.base import Batch, DataOrder, Update, by_length
from refine_core.training.sources.online import OnlineSource

logger = logging.getLogger(__name__)


class _NoReward:
    weights: ClassVar[Mapping[str, float]] = {}

    def score(self, rollouts: Rollouts) -> Scores:
        return Scores([{} for _ in rollouts.texts])


class DistillSource(OnlineSource[Paired]):
    """Its position follows from the step, so it saves nothing."""

    logs_step_time = True

    def __init__(
        self,
        setup: Setup,
        how: Distill,
        steps: int,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        teacher: Teacher,
        answers: Sequence[Completed],
    ) -> None:
        super().__init__(setup, how, problems, held, _NoReward())
        self.steps, self._how, self._teacher = steps, how, teacher
        seed = setup.context.job.seed
        self._prompts, self._answers = DataOrder(problems, seed), DataOrder(answers, seed + 1)
        self.outage: TransientError | None = None
        """What interrupted the stage, if it was the teacher's server."""

    def next_batch(self, step: int) -> Batch[Paired]:
        size, share = self._how.batch_size, Fraction(str(self._how.lmbda))
        start, end = (int(done * size * share) for done in (step, step + 1))
        rows = self._answers.read(step * size - start, size - (end - start))
        metrics: dict[str, float | None] = {}
        if prompts := self._prompts.read(start, end - start):
            collected = self._collect(prompts, step + 1, step)
            every = collected.trajectories
            rows += map(_completed, every)
            metrics = collected.lengths() | {
                "completions/clipped_ratio": fmean(each.is_truncated for each in every),
                "entropy": -fmean(x for each in every for x in each.logprobs),
            }
        pairs = self._paired(rows)
        return Batch([self._update(pairs)], metrics | {"unscored": fmean(x.is_cut for x in pairs)})

    def evaluate_with(self, divergence: Divergence, step: int) -> Evaluation:
        """On the student's own completions of the held-out prompts."""
        setup, every = self.setup, self._collect(self.held, EVALUATION, step).trajectories
        update, parts = self._update(self._paired([*map(_completed, every)])), []
        with torch.no_grad(), setup.spec.autocast():
            for rows in update.share_of(setup.context.ranks):
                loss = DistillLoss(divergence).loss(setup.model, rows, update.normalizers)
                parts.append({"loss": loss.value, **loss.metrics})
                meter.made_progress()
        clipped = {"completions/clipped_ratio": fmean(each.is_truncated for each in every)}
        shown = [
            {"id": each.problem.id, "question": each.problem.question, "response": each.text}
            for each in every[: self._how.eval_samples]
        ]
        return Evaluation(summed(setup.rank_group.gather(summed(parts))) | clipped, shown)

    def _collect(self, problems: Sequence[Problem], draw: int, step: int) -> Collected:
        return self.collector.collect(problems, draw, self.state(step), scored=False)

    def _paired(self, rows: Sequence[Completed]) -> list[Paired]:
        """An outage that lasts stops all ranks as SIGTERM would, so that no step is lost."""
        rank_group, patience = self.setup.rank_group, seconds(SERVER_PATIENCE)

        def pair(own: Sequence[Completed]) -> list[Paired]:
            def ask() -> list[Paired]:
                rank_group.raise_if_stopping()
                return self._teacher.pair(own)

            waiting = f"The teacher gives no answer. Waiting up to {duration(patience)}."
            try:
                with life.own_limit(patience):
                    return retry(
                        ask, TransientError, patience, on_first=lambda _: logger.warning(waiting)
                    )
            except TransientError as error:
                self.outage = error
                raise Interrupted from None

        try:
            return rank_group.split(pair, rows)
        except Interrupted:
            self.outage = next(filter(None, rank_group.gather(self.outage)), None)
            raise

    def _update(self, pairs: Sequence[Paired]) -> Update[Paired]:
        fix = (
            f"The teacher reads {self._teacher.context} tokens, and none above id "
            f"{self._teacher.vocabulary - 1}. Shorten the prompts, or give it a longer context."
        )
        if not (read := [each for each in pairs if each.labels]):
            stage = self.setup.context.stage
            raise InputError(f"{stage}: the teacher could score no token of a batch. {fix}")
        if cut := sum(each.is_cut for each in pairs):
            self.warn("cut", f"{cut} completions teach only as far as the teacher can read. {fix}")
        counts = {
            "tokens": sum(each.labels for each in read),
            "sampled_tokens": sum(len(each.sampled) for each in read),
        }
        return Update(by_length(read, self.setup.micro_batch), counts)

    def finish(self) -> None:
        """There is no reward to watch."""

    def save(self, folder: Path) -> None:
        pass

    def load(self, folder: Path) -> None:
        pass


def _completed(own: Trajectory) -> Completed:
    prompt = own.token_ids[: -len(own.logprobs)]
    return Completed(own.problem.prompt, prompt, own.completion_ids, own.logprobs)
