"""GRPO's advantages and loss (Shao et al., arXiv 2402.03300), with the variants that TRL has.

Among them are GSPO (Zheng et al., arXiv 2507.18071) and RLOO (Ahmadian et al., arXiv 2402.14740).

Shapes: T = one completion's tokens, N = those of a micro-batch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from refine_core.config.training import Grpo
from refine_core.models.labels import FILLER
from refine_core.models.logprobs import score_rows
from refine_core.models.transfer import to_device
from refine_core.rollouts.trajectory import Trajectory
from refine_core.training.algorithms.base import (
    LOGPROB_GAP,
    MAX_IMPORTANCE_RATIO,
    Loss,
    with_aux_loss,
)

_LEAST_DEVIATION = 1e-4
_MOST_STALE_MOVE = math.log(2)
"""Without a limit, stale pushes add up until a run collapses. PPO's 20% would slow learning."""
_CLIP_METRICS = ("low_mean", "high_mean", "region_mean", "low_min", "high_max")


def group_advantages(rewards: Sequence[float | None], size: int, scale: str) -> list[float]:
    """Each reward less the mean of its group of `size`. An unscored one stays out, and gets 0.

    A tied group gets exactly 0: Adam would blow the rounding of its mean up to a whole step.
    """
    advantages, scored = [], [reward for reward in rewards if reward is not None]
    of_batch = stdev(scored) if len(scored) > 1 else 0
    for group in (rewards[start : start + size] for start in range(0, len(rewards), size)):
        known = [reward for reward in group if reward is not None]
        if len(set(known)) < 2:
            advantages += [0.0] * size
            continue
        mean, deviation = fmean(known), stdev(known) if scale == "group" else of_batch
        divisor = 1 if scale == "none" else deviation + _LEAST_DEVIATION
        advantages += [0.0 if reward is None else (reward - mean) / divisor for reward in group]
    return advantages


def leave_one_out_advantages(rewards: Sequence[float | None], size: int) -> list[float]:
    """Each reward less the mean of the others in its group that are scored."""
    centred, advantages = group_advantages(rewards, size, "none"), []
    for start in range(0, len(rewards), size):
        known = sum(reward is not None for reward in rewards[start : start + size])
        advantages += [x * known / max(1, known - 1) for x in centred[start : start + size]]
    return advantages


def advantages_by_span(
    trajectories: Sequence[Trajectory], how: Grpo, costs: Sequence[float] = ()
) -> tuple[list[float], list[float]]:
    """Outside each one's span, and in it (DCPO, arXiv 2603.09117). `costs` come off both rewards.

    A span's is never divided by a deviation: that would drive a confidence to 0 or 1 wherever the
    outcome is partly chance (arXiv 2508.11800).
    """

    def of(rewards: Sequence[float | None], scale: str) -> list[float]:
        if costs:
            rewards = [x if x is None else x - cost for x, cost in zip(rewards, costs, strict=True)]
        if how.loss_type == "rloo":
            return leave_one_out_advantages(rewards, how.num_generations)
        return group_advantages(rewards, how.num_generations, scale)

    outside = of([each.reward_outside_span for each in trajectories], how.scale_rewards)
    return outside, of([each.reward_in_span for each in trajectories], "none")


@dataclass
class GrpoRow:
    trajectory: Trajectory
    advantage: float
    span_advantage: float = 0.0
    """It takes the other's place on the tokens of the trajectory's span."""
    reference_T: Tensor | None = None
    old_T: Tensor | None = None
    """The first iteration still has the weights that sampled, and leaves these for the others."""

    @property
    def tokens(self) -> int:
        return len(self.trajectory.token_ids)

    @property
    def teaches(self) -> bool:
        return bool(self.advantage or self.span_advantage)

    @property
    def token_advantages(self) -> float | list[float]:
        if not (span := self.trajectory.span):
            return self.advantage
        places = range(len(self.trajectory.logprobs))
        return [self.span_advantage if place in span.tokens else self.advantage for place in places]


@dataclass(frozen=True)
class GrpoLoss:
    """Its normalizers are the batch's `completions`, and their `tokens` that carry loss.

    Rows that add nothing to the loss may be left out. `read_tokens` counts those of the others.
    """

    how: Grpo
    corrects_sampler: bool = False
    """Whether each token is weighed by its probability here over that in the sampler."""
    aux_loss_weight: float = 0.0

    def loss(self, model: Any, rows: Sequence[GrpoRow], normalizers: Mapping[str, int]) -> Loss:
        how, sequences = self.how, [row.trajectory.labelled for row in rows] or [FILLER]
        scores = score_rows(model, sequences, how.temperature, aux_loss=bool(self.aux_loss_weight))
        has_kl_term = how.beta and how.loss_type != "rloo"  # RLOO's is in the advantages.
        metrics: dict[str, Any] = {"kl": 0.0} if has_kl_term else {}
        if not rows:
            metrics |= {f"clip_ratio/{name}": 0.0 for name in _CLIP_METRICS if name != "low_min"}
            metrics |= {} if normalizers["read_tokens"] else {"clip_ratio/low_min": 0.0}
            return Loss(0 * scores.logprobs.sum(), metrics)
        new_N, lengths = scores.logprobs, [len(row.trajectory.logprobs) for row in rows]

        def per_token(values: Sequence[Any]) -> Tensor:
            """From each row's number, or numbers. Those on the host go over in one copy."""
            pairs = zip(values, lengths, strict=True)
            parts = [torch.as_tensor(x, dtype=new_N.dtype).expand(n) for x, n in pairs]
            return to_device(torch.cat(parts), new_N.device)

        for row, new_T in zip(rows, new_N.detach().split(lengths), strict=True):
            row.old_T = new_T if row.old_T is None else row.old_T
        old_N = per_token([row.old_T for row in rows])
        advantages_N, log_ratio_N = per_token([row.token_advantages for row in rows]), new_N - old_N
        ratio_N = log_ratio_N.exp()
        if how.loss_type == "rloo":
            # The value is the whole completion's ratio. Each token carries its own part of that
            # ratio's gradient, so that the correction for the sampler can weigh it alone.
            whole_N = per_token(
                [own_T.sum().exp() for own_T in log_ratio_N.detach().split(lengths)]
            )
            ratio_N = whole_N * (1 + per_token(lengths) * (new_N - new_N.detach()))
        elif how.importance_sampling_level == "sequence":
            ratio_N = per_token([*map(_sequence_ratio, rows, log_ratio_N.split(lengths))])
        low, high = 1 - how.epsilon, 1 + (how.epsilon_high or how.epsilon)
        losses_N = -torch.minimum(ratio_N * advantages_N, ratio_N.clamp(low, high) * advantages_N)
        if self.corrects_sampler:
            gaps_N = old_N - per_token([row.trajectory.logprobs for row in rows])
            losses_N = losses_N * gaps_N.exp().clamp(max=MAX_IMPORTANCE_RATIO)
            metrics |= _gap_metrics(gaps_N, normalizers["read_tokens"])
            if how.max_staleness:
                # The ratio above starts at 1, and knows nothing of the steps since the sampling.
                has_moved_N = gaps_N * advantages_N.sign() > _MOST_STALE_MOVE
                losses_N = losses_N * ~has_moved_N
                metrics["staleness/clipped_ratio"] = has_moved_N.sum() / normalizers["tokens"]
        if has_kl_term:
            gaps_N = per_token([row.reference_T for row in rows]) - new_N
            # The ratio makes the gradient that of the KL itself, and not only of its estimate.
            kl_N = (gaps_N.exp() - gaps_N - 1) * log_ratio_N.exp()
            losses_N = losses_N + how.beta * kl_N
            metrics["kl"] = kl_N.detach().sum() / normalizers["tokens"]
        is_low_N = (ratio_N < low) & (advantages_N < 0)
        is_high_N = (ratio_N > high) & (advantages_N > 0)
        metrics |= self._clip_metrics(is_low_N, is_high_N, lengths, normalizers)
        of_completions = [normalizers["completions"] * length for length in lengths]
        divisors = {
            "dapo": [normalizers["tokens"]] * len(rows),
            **dict.fromkeys(("grpo", "gspo", "rloo"), of_completions),
            "dr_grpo": [normalizers["completions"] * how.max_completion_length] * len(rows),
        }
        loss = Loss((losses_N / per_token(divisors[how.loss_type])).sum(), metrics)
        return with_aux_loss(loss, scores.aux_loss, self.aux_loss_weight, normalizers["passes"])

    def _clip_metrics(
        self, is_low_N: Tensor, is_high_N: Tensor, lengths: list[int], counts: Mapping[str, int]
    ) -> dict[str, Any]:
        low_B, high_B = (
            torch.stack([own_T.mean() for own_T in x.float().split(lengths)])
            for x in (is_low_N, is_high_N)
        )
        if self.how.importance_sampling_level == "sequence":
            low, high = low_B.sum() / counts["completions"], high_B.sum() / counts["completions"]
        else:
            low, high = is_low_N.sum() / counts["tokens"], is_high_N.sum() / counts["tokens"]
        least = low_B.min() if counts["read_tokens"] == counts["tokens"] else 0.0
        values = (low, high, low + high, least, high_B.max())
        return {f"clip_ratio/{name}": x for name, x in zip(_CLIP_METRICS, values, strict=True)}


def _sequence_ratio(row: GrpoRow, log_ratio_T: Tensor) -> Tensor:
    """With a span it is GSPO-token's: the same value, but each token has only its own gradient."""
    ratio = log_ratio_T.mean().exp()
    if not row.trajectory.span:
        return ratio
    return ratio.detach() * (1 + (log_ratio_T - log_ratio_T.detach()))


def _gap_metrics(gaps_N: Tensor, tokens: int) -> dict[str, Tensor]:
    raw_N = gaps_N.exp()
    found = {
        f"{LOGPROB_GAP}/mean": gaps_N.abs().sum() / tokens,
        f"{LOGPROB_GAP}/max": gaps_N.abs().max(),
        "sampling/frac_modified_importance_sampling_ratio": (raw_N > MAX_IMPORTANCE_RATIO).sum()
        / tokens,
    }
    for kind, ratios_N in (("", raw_N.clamp(max=MAX_IMPORTANCE_RATIO)), ("raw_", raw_N)):
        name = f"sampling/{kind}importance_sampling_ratio"
        found |= {f"{name}/min": ratios_N.min(), f"{name}/max": ratios_N.max()}
        found[f"{name}/mean"] = ratios_N.sum() / tokens
    return found
