"""Sampling and scoring trajectories, on training prompts and on held-out ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean, stdev
from typing import Any

from refine_core.data.records import Problem
from refine_core.generation.decoding import Sampled
from refine_core.generation.generator import Sampling
from refine_core.rollouts.engines import Engine
from refine_core.rollouts.rewards import Reward, Rollouts, Scores, total
from refine_core.rollouts.sync.weights import PolicyWeights
from refine_core.rollouts.trajectory import Trajectory
from refine_core.telemetry import meter

EVALUATION = 0
"""The draw of every evaluation, so that two differ by the weights alone."""


@dataclass(frozen=True)
class Collected:
    trajectories: list[Trajectory]
    logged: dict[str, float]
    """The means of what the rewards have logged."""

    def means(self) -> dict[str, float | None]:
        every = self.trajectories
        return {
            "reward": _mean(each.reward for each in every),
            **{f"rewards/{n}/mean": _mean(t.rewards[n] for t in every) for n in every[0].rewards},
            "completions/clipped_ratio": fmean(each.is_truncated for each in every),
            "unscored": fmean(each.reward is None for each in every),
            **self.logged,
        }

    def spreads(self) -> dict[str, float | None]:
        every = self.trajectories
        found = {f"rewards/{n}/std": _std(t.rewards[n] for t in every) for n in every[0].rewards}
        return found | {"reward_std": _std(each.reward for each in every)}

    def lengths(self) -> dict[str, float | None]:
        every = [len(each.logprobs) for each in self.trajectories]
        ended = [len(each.logprobs) for each in self.trajectories if not each.is_truncated]
        return {
            f"completions/{name}_{what}": float(reduce(lengths or [0]))
            for what, lengths in (("length", every), ("terminated_length", ended))
            for name, reduce in (("mean", fmean), ("min", min), ("max", max))
        }


@dataclass(frozen=True)
class RolloutCollector:
    """Each rank samples and scores a run of consecutive problems, and gets all trajectories."""

    policy: PolicyWeights
    engine: Engine
    sampling: Sampling
    reward: Reward
    reward_runs_policy: bool = False
    """Whether the reward makes forward passes of the trained model."""

    def collect(
        self, problems: Sequence[Problem], draw: int, state: Any, scored: bool = True
    ) -> Collected:
        """`draw` selects the random numbers, and `state` is the rewards' `trainer_state`."""
        ranks, chat = self.policy.rank_group.ranks, self.engine.generator.chat
        start, end = (len(problems) * r // ranks.count for r in (ranks.rank, ranks.rank + 1))
        sampling = replace(self.sampling, seed=self.sampling.seed * 1_000_003 + draw)
        phases = ("evaluate", "evaluate") if draw == EVALUATION else ("sample", "reward")

        def sample_own() -> list[tuple[list[int], Sampled, str]]:
            rendered = [chat.render(problem.prompt) for problem in problems[start:end]]
            prompts = [*map(chat.encode, rendered)]
            with self.policy.spec.autocast():
                samples = self.engine.generator.sample(prompts, sampling, numbers=range(start, end))
            texts = [chat.reply(text, s.content) for text, s in zip(rendered, samples, strict=True)]
            return [*zip(prompts, samples, texts, strict=True)]

        def score_own() -> Scores:
            texts, ids = (
                [text for *_, text in drawn[start:end]],
                [s.ids for _, s, _ in drawn[start:end]],
            )
            if not (scored and texts):
                return Scores([{} for _ in texts])
            return self.reward.score(Rollouts(problems[start:end], texts, ids, state))

        with meter.phase(phases[0]), self.engine.synced(state.global_step):
            drawn = [*chain(*self.policy.rank_group.together(sample_own))]
        # A colocated vLLM may sleep by now, and so leave its memory to a reward model.
        with meter.phase(phases[1]), ExitStack() as stack:
            if scored and self.reward_runs_policy:
                stack.enter_context(self.policy.full_weights())
                stack.enter_context(self.policy.spec.autocast())
            everyones = self.policy.rank_group.together(score_own)
        rows = zip(drawn, chain(*(scores.parts for scores in everyones)), strict=True)
        trajectories = [
            Trajectory(
                problem,
                token_ids=[*prompt, *sample.ids],
                loss_mask=[False] * len(prompt) + [True] * len(sample.ids),
                logprobs=sample.logprobs,
                values=sample.values,
                policy_versions=[state.global_step],
                messages=[*problem.prompt, {"role": "assistant", "content": text}],
                finish_reason="stop" if sample.ended else "length",
                rewards=parts,
                reward=total(parts, self.reward.weights),
            )
            for problem, ((prompt, sample, text), parts) in zip(problems, rows, strict=True)
        ]
        logged: dict[str, list[float]] = defaultdict(list)
        for scores in everyones:
            for name, values in scores.metrics.items():
                logged[name] += values
        return Collected(trajectories, Scores([], logged).means)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return stdev(known) if len(known) > 1 else None
