"""PPO's formulas. Each takes real tokens only, so there is no padding to mask.

Shapes: T = one completion's tokens, N = those of many.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Self

import torch
from torch import Tensor

_LEAST_DEVIATION = 1e-6


@dataclass(frozen=True)
class Normalization:
    gain: float = 1.0
    bias: float = 0.0

    @classmethod
    def of(cls, rewards: Sequence[float]) -> Self:
        """What gives these rewards a mean of 0 and a sample deviation of 1."""
        deviation = stdev(rewards) if len(rewards) > 1 else 0
        gain = 1 / deviation if deviation >= _LEAST_DEVIATION else 1.0
        return cls(gain, -gain * fmean(rewards) if rewards else 0.0)

    def __call__(self, reward: float) -> float:
        return self.gain * reward + self.bias


def token_rewards(old_T: Tensor, reference_T: Tensor, reward: float, kl_coef: float) -> Tensor:
    """Each token pays its KL penalty, and the last one earns the reward."""
    rewards_T = kl_coef * (reference_T - old_T)
    rewards_T[-1] += reward
    return rewards_T


def whiten(rows: Sequence[Tensor], keep_mean: bool = False) -> list[Tensor]:
    """By the population statistics of all the rows' tokens together."""
    variance, mean = torch.var_mean(torch.cat([*rows]), correction=0)
    return [(row - mean) / (variance + 1e-8).sqrt() + (mean if keep_mean else 0) for row in rows]


def gae(rewards_T: Tensor, values_T: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Return advantages and returns (arXiv 1506.02438). Nothing follows the last token."""
    next_T = torch.nn.functional.pad(values_T[1:], (0, 1))
    backwards, running = [], 0.0
    for delta in reversed((rewards_T + gamma * next_T - values_T).tolist()):
        backwards.append(running := delta + gamma * lam * running)
    advantages_T = values_T.new_tensor(backwards[::-1])
    return advantages_T, advantages_T + values_T


def policy_losses(ratio_N: Tensor, advantages_N: Tensor, cliprange: float) -> Tensor:
    clipped_N = ratio_N.clamp(1 - cliprange, 1 + cliprange)
    return torch.maximum(-advantages_N * ratio_N, -advantages_N * clipped_N)


def value_losses(new_N: Tensor, old_N: Tensor, returns_N: Tensor, cliprange: float) -> Tensor:
    clipped_N = old_N + (new_N - old_N).clamp(-cliprange, cliprange)
    return 0.5 * torch.maximum((new_N - returns_N) ** 2, (clipped_N - returns_N) ** 2)
