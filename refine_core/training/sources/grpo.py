"""GRPO's batches: groups of trajectories, each batch for `num_iterations` steps."""

import math
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor

from refine_core.config.training import Grpo
from refine_core.data.records import Problem
from refine_core.models.labels import FILLER
from refine_core.models.logprobs import aux_loss_weight, score_rows
from refine_core.models.transfer import to_lists
from refine_core.rollouts.collector import Collected
from refine_core.rollouts.rewards import Reward
from refine_core.rollouts.trajectory import Trajectory
from refine_core.telemetry import meter
from refine_core.training.algorithms.base import LOGPROB_GAP
from refine_core.training.algorithms.grpo import GrpoRow, advantages_by_span
from refine_core.training.setup import Reference, Setup
from refine_core.training.sources.base import Batch, Update, chunks
from refine_core.training.sources.groups import (
    has_loss,
    is_tied,
    joined,
    refill_size,
    signals,
    to_train,
)
from refine_core.training.sources.online import OnlineSource
from refine_core.training.sources.prompts import PromptSchedule

Figures = dict[str, float | None]

_TIED_STREAK = 5
_DRAWS_A_ROUND = 2**40
"""Far more than a run has steps, so that no two rounds share their random numbers."""


class GrpoSource(OnlineSource[GrpoRow]):
    logs_step_time = True

    def __init__(
        self,
        setup: Setup,
        how: Grpo,
        steps: int,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        reward: Reward,
        reference: Reference | None,
    ) -> None:
        super().__init__(setup, how, problems, held, reward)
        self.steps, self.stride, self._how = steps, how.num_iterations, how
        self.prompts = PromptSchedule(problems, how, setup.context.job.seed)
        self._rounds = 0
        """The last batch's extra ones."""
        self._reference, self._tied_streak = reference, 0
        self._again: Batch[GrpoRow] = Batch([])

    @property
    def is_exact(self) -> bool:
        """Whether the sampler's log-probabilities are the trained model's, but for rounding."""
        return self.collector.engine.is_exact and not self._how.max_staleness

    def next_batch(self, step: int) -> Batch[GrpoRow]:
        if step % self.stride:
            return self._again
        how, size, number = self._how, self._how.num_generations, step // self.stride
        idle = meter.idle_seconds()
        collected = self.collect(self.prompts.of_batch(number), step)
        every = collected.trajectories
        groups = [[t for t in own if t.reward is not None] for own in chunks(every, size)]
        self._watch_ties(all(map(is_tied, groups)))
        logprobs = [x for each in every if has_loss(each, how) for x in each.logprobs]
        update, shared = self._update(trained := to_train(every, how))
        shared["entropy"] = -fmean(logprobs or [0])
        if not (self.is_exact or update.normalizers["read_tokens"]):
            shared |= {f"{LOGPROB_GAP}/mean": None, f"{LOGPROB_GAP}/max": None}
        self._again = Batch([update], shared)
        tied = fmean(len(group) > 1 and is_tied(group) for group in groups)
        metrics = collected.lengths() | collected.means() | collected.spreads()
        metrics |= {"frac_reward_zero_std": tied, **self._again.metrics}
        if how.max_refill_rounds:
            metrics |= {
                "refill/rounds": self._rounds,
                "refill/sampled_groups": len(groups),
                "refill/signal_groups": sum(signals(trained, how)),
            }
        self.signal_watch.observe(every)
        skipped = self.prompts.finish(number, [is_tied(g) if len(g) > 1 else None for g in groups])
        if how.skip_tied_prompts:
            metrics["frac_prompts_skipped"] = skipped / (skipped + len(groups))
        if how.max_staleness or self.collector.toolbox.settings.has_tools:
            metrics["idle_time"], shared["idle_time"] = meter.idle_seconds() - idle, 0.0
        if how.max_staleness:
            lags = [step - version for each in every for version in each.policy_versions]
            metrics |= {"staleness/mean": fmean(lags), "staleness/max": max(lags)}
        return Batch(self._again.updates, metrics)

    def sample(self, problems: Sequence[Problem], step: int) -> Collected:
        """Go on to further prompts, until the batch is full of groups with a signal."""
        how, rounds = self._how, [super().sample(problems, step)]
        while len(rounds) <= how.max_refill_rounds:
            if not (count := refill_size(joined(rounds).trajectories, how)):
                break
            more = self.prompts.of_batch(step // self.stride, len(rounds), count)
            draw = step + 1 + len(rounds) * _DRAWS_A_ROUND
            rounds.append(self.collector.collect(more, draw, self.state(step)))
        self._rounds = len(rounds) - 1
        return joined(rounds)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.setup.context.ranks.leads:
            self.prompts.save(folder)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.prompts.load(folder)

    def _update(self, trajectories: Sequence[Trajectory]) -> tuple[Update[GrpoRow], Figures]:
        """Rows stay in their order, so that those of one prompt are packed together.

        Without a KL term or experts to balance, a row with no advantage is not read.
        """
        how = self._how
        every = [*map(GrpoRow, trajectories, *advantages_by_span(trajectories, how))]
        reads_all = bool(how.beta or aux_loss_weight(self.setup.model))
        parts = (
            [row for row in rows if has_loss(row.trajectory, how) and (row.teaches or reads_all)]
            for rows in chunks(every, self.setup.micro_batch)
        )
        read = [rows for rows in parts if rows]
        counts = {
            "completions": len(trajectories),
            "tokens": sum(len(each.logprobs) for each in trajectories if has_loss(each, how)),
            "read_tokens": sum(len(row.trajectory.logprobs) for rows in read for row in rows),
        }
        update = Update(read, counts)
        if not self._reference:
            return update, {}
        with self._reference() as model:
            for row, logprobs_T in self._score_own(update, model):
                row.reference_T = logprobs_T
        return update, self._charge_kl(update, every) if how.loss_type == "rloo" else {}

    def _charge_kl(self, update: Update[GrpoRow], every: Sequence[GrpoRow]) -> Figures:
        """RLOO takes each completion's KL off its reward, and so off its siblings' baseline."""
        how, places = self._how, {id(row): place for place, row in enumerate(every)}
        scored = self._score_own(update, self.setup.model)
        sums = to_lists([(own_T - cast(Tensor, row.reference_T)).sum() for row, own_T in scored])
        own = {places[id(row)]: kl for (row, _), [kl] in zip(scored, sums, strict=True)}
        kls = ChainMap(*self.setup.rank_group.gather(own))
        costs = [how.beta * kls.get(place, 0) for place in range(len(every))]
        advantages = advantages_by_span([row.trajectory for row in every], how, costs)
        for row, outside, inside in zip(every, *advantages, strict=True):
            row.advantage, row.span_advantage = outside, inside
        return {"kl": math.fsum(kls.values()) / max(1, update.counts["tokens"])}

    @torch.no_grad()
    def _score_own(self, update: Update[GrpoRow], model: Any) -> list[tuple[GrpoRow, Tensor]]:
        """Each rank gets the log-probabilities of the rows that it will train on."""
        found: list[tuple[GrpoRow, Tensor]] = []
        with self.setup.spec.autocast():
            for rows in update.share_of(self.setup.context.ranks):
                sequences = [row.trajectory.labelled for row in rows] or [FILLER]
                logprobs_N = score_rows(model, sequences, self._how.temperature).logprobs
                if lengths := [len(row.trajectory.logprobs) for row in rows]:
                    found += zip(rows, logprobs_N.split(lengths), strict=True)
        return found

    def _watch_ties(self, all_tie: bool) -> None:
        self._tied_streak = self._tied_streak + 1 if all_tie else 0
        if self._tied_streak == _TIED_STREAK:
            self.warn(
                "tied",
                f"for {_TIED_STREAK} steps, all completions of each prompt got the same reward, so "
                "nothing was learned. Check the rewards, or raise grpo.temperature or "
                "grpo.num_generations.",
            )
