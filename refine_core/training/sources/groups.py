"""GRPO's groups: which of them have a signal, and refilling a step whose groups tied.

Refilling is DAPO's dynamic sampling (Yu et al., arXiv 2503.14476). There the last round's surplus
is thrown away; here it is trained on.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from refine_core.config.training import Grpo
from refine_core.rollouts.collector import Collected
from refine_core.rollouts.trajectory import Trajectory
from refine_core.training.algorithms.grpo import group_advantages
from refine_core.training.sources.base import chunks


def has_loss(trajectory: Trajectory, how: Grpo) -> bool:
    return not (trajectory.fault or (how.mask_truncated_completions and trajectory.is_truncated))


def has_signal(group: Sequence[Trajectory], how: Grpo) -> bool:
    """Whether its rewards move the weights. Copies cancel out, even if their rewards differ."""
    if len({tuple(each.token_ids) for each in group if each.reward is not None}) < 2:
        return False
    return any(
        x and has_loss(each, how)
        for rewards in _compared(group)
        for x, each in zip(group_advantages(rewards, len(group), "none"), group, strict=True)
    )


def is_tied(group: Sequence[Trajectory]) -> bool:
    return all(len(set(rewards) - {None}) < 2 for rewards in _compared(group))


def _compared(group: Sequence[Trajectory]) -> tuple[list[float | None], list[float | None]]:
    return [each.reward_outside_span for each in group], [each.reward_in_span for each in group]


def signals(trajectories: Sequence[Trajectory], how: Grpo) -> list[bool]:
    return [has_signal(group, how) for group in chunks(trajectories, how.num_generations)]


def refill_size(sampled: Sequence[Trajectory], how: Grpo) -> int:
    """The prompts that should fill the batch at the rate so far, and at most a batch of them."""
    found = signals(sampled, how)
    missing = max(0, how.prompts_per_batch - sum(found))
    return min(how.prompts_per_batch, math.ceil(missing * len(found) / max(1, sum(found))))


def to_train(sampled: Sequence[Trajectory], how: Grpo) -> list[Trajectory]:
    """Every group with a signal, and the first of the others if the batch is still short."""
    found = signals(sampled, how)
    fillers = [i for i, own in enumerate(found) if not own]
    left_out = set(fillers[max(0, how.prompts_per_batch - sum(found)) :])
    return [each for i, each in enumerate(sampled) if i // how.num_generations not in left_out]


def joined(rounds: Sequence[Collected]) -> Collected:
    """What the rewards have logged is weighed by each round's size."""
    if len(rounds) == 1:
        return rounds[0]
    logged = {}
    for name in dict.fromkeys(name for each in rounds for name in each.logged):
        own = [each for each in rounds if name in each.logged]
        logged[name] = fmean([e.logged[name] for e in own], [len(e.trajectories) for e in own])
    every = [trajectory for each in rounds for trajectory in each.trajectories]
    return replace(rounds[-1], trajectories=every, logged=logged)
