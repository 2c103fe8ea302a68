"""PPO's advantages and loss (Schulman et al., arXiv 1707.06347), beside any supervised terms.

Shapes: T = one completion's tokens, N = those of many, V = vocabulary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from refine_core.config.training import Ppo
from refine_core.models.labels import FILLER, IGNORED, Labelled, label_count
from refine_core.models.loading import device
from refine_core.models.logprobs import labelled_output
from refine_core.models.transfer import indices_on, to_device, to_lists
from refine_core.rollouts.trajectory import Trajectory
from refine_core.training.algorithms import ppo_maths as maths
from refine_core.training.algorithms.base import LOGPROB_GAP, MAX_IMPORTANCE_RATIO, Loss
from refine_core.training.algorithms.supervised import Row, Supervised, targets_by_name

SAMPLED = "sampled"
"""The name of a row's own completion among its targets."""


class Estimates(NamedTuple):
    """What the models make of each token of a completion, before the step's updates."""

    logprobs: list[float]
    values: list[float]
    reference: list[float]


class Experience(NamedTuple):
    logprobs_T: Tensor
    values_T: Tensor
    advantages_T: Tensor
    returns_T: Tensor


@dataclass(frozen=True)
class PpoRow(Row):
    """An unscored completion has no experience, and is not among its targets."""

    experience: Experience | None = None


def experiences(
    trajectories: Sequence[Trajectory],
    estimates: Sequence[Estimates],
    rewards: Sequence[float],
    how: Ppo,
) -> tuple[list[Experience], dict[str, float]]:
    """Return them, and figures for the log. Every rank does this alike, for the whole batch."""
    old, values, reference, drawn = (
        [torch.tensor(row, dtype=torch.float64) for row in rows]
        for rows in (*zip(*estimates, strict=True), [each.logprobs for each in trajectories])
    )
    earned = [
        maths.token_rewards(*each, how.kl_coef)
        for each in zip(old, reference, rewards, strict=True)
    ]
    if how.whiten_rewards:
        earned = maths.whiten(earned, keep_mean=True)
    found = [maths.gae(*each, how.gamma, how.lam) for each in zip(earned, values, strict=True)]
    advantages, returns = maths.whiten([a for a, _ in found]), [r for _, r in found]
    made = []
    for i in range(len(trajectories)):
        correction = (old[i] - drawn[i]).exp().clamp(max=MAX_IMPORTANCE_RATIO)
        parts = (old[i], values[i], advantages[i] * correction, returns[i])
        made.append(Experience(*(x.float() for x in parts)))
    old_N, returns_N = torch.cat(old), torch.cat(returns)
    figures = {"entropy": -old_N.mean()}
    if how.kl_coef:
        figures["kl"] = (old_N - torch.cat(reference)).mean()
    if spread := returns_N.var(correction=0):
        figures["explained_variance"] = (
            1 - (returns_N - torch.cat(values)).var(correction=0) / spread
        )
    if (gaps_N := (old_N - torch.cat(drawn)).abs()).any():
        figures |= {f"{LOGPROB_GAP}/mean": gaps_N.mean(), f"{LOGPROB_GAP}/max": gaps_N.max()}
    return made, {name: float(value) for name, value in figures.items()}


@dataclass(frozen=True)
class Policy:
    """A model's logits at one temperature, with no end token before `min_tokens`."""

    temperature: float
    min_tokens: int
    ends: Sequence[int]

    @classmethod
    def of(cls, model: Any, how: Ppo) -> Self:
        return cls(how.temperature, how.min_completion_length, model.generation_config.eos_token_id)

    def logprobs(self, logits_NV: Tensor, rows: Sequence[Labelled]) -> Tensor:
        replies = [[label for label in labels if label != IGNORED] for _, labels in rows]
        targets_N = indices_on([*chain(*replies)], logits_NV.device)
        logits_NV = logits_NV.float() / self.temperature
        if self.min_tokens:
            places = enumerate(place for reply in replies for place in range(len(reply)))
            early = [[token] for token, place in places if place < self.min_tokens]
            early_N1, ends = (indices_on(x, logits_NV.device) for x in (early, self.ends))
            # A plain number would be copied to the device, with a wait.
            logits_NV[early_N1, ends] = logits_NV.new_full((), -torch.inf)
        return -torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="none")

    @torch.no_grad()
    def score(
        self, model: Any, rows: Sequence[Labelled], at_once: int
    ) -> list[tuple[list[float], list[float]]]:
        """Return each row's log-probabilities and, if the model has a head, its values."""
        order, parts = sorted(range(len(rows)), key=lambda i: len(rows[i][0])), []
        for batch in (order[start : start + at_once] for start in range(0, len(rows), at_once)):
            output = labelled_output(model, part := [rows[i] for i in batch], device())
            logprobs_N = self.logprobs(output.logits[0], part)
            parts += [logprobs_N, output.value[0] if hasattr(output, "value") else logprobs_N[:0]]
        read, found = to_lists(parts), {}
        logprobs, values = chain(*read[::2]), chain(*read[1::2])
        for i in order:
            count = label_count(rows[i])
            found[i] = [*islice(logprobs, count)], [*islice(values, count)]
        return [found[i] for i in range(len(rows))]


@dataclass(frozen=True)
class PpoLoss:
    """One forward pass gives the logits and values of completions and supervised targets alike."""

    how: Ppo
    policy: Policy
    supervised: Supervised

    def loss(self, model: Any, rows: Sequence[PpoRow], normalizers: Mapping[str, int]) -> Loss:
        named = targets_by_name(rows, normalizers)
        sampled = named.pop(SAMPLED, [])
        taught = [sequence for own in named.values() for sequence in own]
        output = labelled_output(model, sampled + taught or [FILLER], device())
        logits_NV, values_N, end = output.logits[0], output.value[0], sum(map(label_count, sampled))
        parts = []
        if sampled:
            new_N = self.policy.logprobs(logits_NV[:end] if taught else logits_NV, sampled)
            parts.append(self._clipped(new_N, values_N[:end], rows, normalizers[SAMPLED]))
        else:
            parts.append(
                Loss(0 * (values_N.sum() + (0 if taught else logits_NV.float().sum())), {})
            )
        if taught:
            logprobs_N = Policy(1, 0, ()).logprobs(logits_NV[end:] if end else logits_NV, taught)
            parts.append(self.supervised.terms(named, logprobs_N, normalizers))
        metrics = {name: value for part in parts for name, value in part.metrics.items()}
        return Loss(torch.stack([part.value for part in parts]).sum(), metrics)

    def _clipped(
        self, new_N: Tensor, values_N: Tensor, rows: Sequence[PpoRow], tokens: int
    ) -> Loss:
        how, past = self.how, [row.experience for row in rows if row.experience]
        columns = torch.stack([torch.cat(column) for column in zip(*past, strict=True)])
        old_N, old_values_N, advantages_N, returns_N = to_device(columns, new_N.device)
        ratio_N = (change_N := new_N - old_N).exp()
        policy_N = maths.policy_losses(ratio_N, advantages_N, how.cliprange)
        value_N = maths.value_losses(values_N, old_values_N, returns_N, how.cliprange_value)
        sums = {
            "loss/policy": policy_N.sum(),
            "loss/value": value_N.sum(),
            "clip_ratio": (policy_N > -advantages_N * ratio_N).sum(),
            "approx_kl": (ratio_N - 1 - change_N).sum(),
        }
        value = (sums["loss/policy"] + how.vf_coef * sums["loss/value"]) / tokens
        return Loss(value, {name: total.detach() / tokens for name, total in sums.items()})
