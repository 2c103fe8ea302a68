"""Sampling and scoring trajectories, on training prompts and on held-out ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean, stdev
from typing import Any, NamedTuple

from refine_core.data.records import Problem
from refine_core.generation.generator import Sampling
from refine_core.rollouts.calibration import ConfidenceScore
from refine_core.rollouts.engines import Engine
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.play import play
from refine_core.rollouts.players import TokenPlayer
from refine_core.rollouts.rewards import Reward, Rollouts, Scores, total
from refine_core.rollouts.spans import confidence_tokens
from refine_core.rollouts.sync.weights import PolicyWeights
from refine_core.rollouts.tools.calling import Then
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.rollouts.trajectory import Span, ToolUsage, Trajectory
from refine_core.telemetry import meter

EVALUATION = 0
"""The draw of every evaluation, so that two differ by the weights alone."""


@dataclass(frozen=True)
class Collected:
    trajectories: list[Trajectory]
    logged: dict[str, float]
    """The means of what the tools and the rewards have logged."""
    episodes: Sequence[Episode] = ()
    """This rank's own, with their environments."""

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


class Started(NamedTuple):
    """A rank's episodes of one batch."""

    episodes: list[Episode]
    sampling: Sampling


Scored = tuple[list[Trajectory], Scores]


@dataclass(frozen=True)
class RolloutCollector:
    """Each rank plays and scores a run of consecutive problems, and gets all trajectories."""

    policy: PolicyWeights
    engine: Engine
    sampling: Sampling
    reward: Reward
    toolbox: Toolbox
    as_asked: Callable[[Problem], Problem]
    """Adds to a question, after what an environment has added."""
    reward_runs_policy: bool = False
    """Whether the reward makes forward passes of the trained model."""

    @property
    def player(self) -> TokenPlayer:
        return TokenPlayer(self.engine.generator, self.policy.spec.autocast)

    def collect(
        self, problems: Sequence[Problem], draw: int, state: Any, scored: bool = True
    ) -> Collected:
        """`draw` selects the random numbers, and `state` is the rewards' `trainer_state`."""
        rank_group, own = self.policy.rank_group, list[Started]()
        phases = ("evaluate", "evaluate") if draw == EVALUATION else ("sample", "reward")
        start = partial(self.start, problems, self.share(len(problems)), draw, 0)

        def start_own() -> None:
            with meter.waiting_for_tools():
                own.append(self.toolbox.caller.wait_for(start))

        def score_own() -> Scored:
            with meter.waiting_for_tools():
                self.toolbox.add_rewards(episodes if scored else [])
            return self.score(episodes, state, scored)

        rank_group.together(start_own)
        [(episodes, sampling)] = own
        with meter.phase(phases[0]), self.engine.synced(state.global_step):
            play(episodes, self.player, self.toolbox, sampling, rank_group.together)
        for episode in episodes:
            episode.versions = [state.global_step] * episode.own_turns
        # A colocated vLLM may sleep by now, and so leave its memory to a reward model.
        with meter.phase(phases[1]), ExitStack() as stack:
            if scored and self.reward_runs_policy:
                stack.enter_context(self.policy.full_weights())
                stack.enter_context(self.policy.spec.autocast())
            everyones = rank_group.together(score_own)
        return self.pooled(everyones, episodes)

    def share(self, count: int) -> range:
        """This rank's places among so many problems."""
        ranks = self.policy.rank_group.ranks
        return range(count * ranks.rank // ranks.count, count * (ranks.rank + 1) // ranks.count)

    def start(
        self, problems: Sequence[Problem], places: range, draw: int, pool: int, then: Then[Started]
    ) -> None:
        sampling = replace(self.sampling, seed=self.sampling.seed * 1_000_003 + draw)

        def ask(own: list[Episode]) -> None:
            then(Started([replace(e, problem=self.as_asked(e.problem)) for e in own], sampling))

        self.toolbox.reset([problems[i] for i in places], places, sampling.seed, pool, ask)

    def score(self, episodes: Sequence[Episode], state: Any, scored: bool = True) -> Scored:
        """Once they have their environments' own rewards."""
        whole = [each for each in episodes if scored and not each.fault]
        scores = self.reward.score(Rollouts.of(whole, state)) if whole else Scores([])
        parts = {each.number: own for each, own in zip(whole, scores.parts, strict=True)}
        unscored = dict.fromkeys(self.reward.weights if scored else ())
        spans = {
            each.number: self._span(each, parts[each.number], own)
            for each, own in zip(whole, scores.confidences, strict=False)
        }
        made = [
            self._trajectory(each, parts.get(each.number, unscored), spans.get(each.number))
            for each in episodes
        ]
        return made, scores

    def pooled(self, everyones: Sequence[Scored], own: Sequence[Episode]) -> Collected:
        logged: dict[str, list[float]] = defaultdict(list)
        for _, scores in everyones:
            for name, values in scores.metrics.items():
                logged[name] += values
        trajectories = [*chain(*(made for made, _ in everyones))]
        usage = _tool_metrics(trajectories) if self.toolbox.settings.has_tools else {}
        return Collected(trajectories, usage | Scores([], logged).means, own)

    def _span(
        self, episode: Episode, parts: Mapping[str, float | None], score: ConfidenceScore
    ) -> Span | None:
        """Without one, all tokens get the whole reward, and so the cost of stating nothing."""
        weights = self.reward.weights
        other = total({**parts, **score.other_parts}, weights)
        if other is None or total(parts, weights) is None:
            return None
        tokens = confidence_tokens(episode, self.engine.generator.chat.decode)
        return Span(tokens, score.reward, other) if tokens else None

    def _trajectory(
        self, episode: Episode, parts: Mapping[str, float | None], span: Span | None
    ) -> Trajectory:
        return Trajectory(
            episode.problem,
            episode.token_ids,
            episode.loss_mask,
            episode.logprobs,
            episode.values,
            policy_versions=episode.versions,
            messages=[*episode.problem.prompt, *episode.turns],
            finish_reason=episode.finish_reason,
            rewards=parts,
            reward=total(parts, self.reward.weights),
            tool_usage=ToolUsage(episode.tool_calls, episode.tool_errors, episode.tool_seconds),
            fault=episode.fault,
            span=span,
        )


def _tool_metrics(every: Sequence[Trajectory]) -> dict[str, float]:
    """Means for each episode. The two frequencies are TRL's, whose failures are for each call."""
    calls, errors, seconds = map(sum, zip(*(each.tool_usage for each in every), strict=True))
    return {
        "tools/turns": fmean(len(each.policy_versions) for each in every),
        "tools/call_frequency": calls / len(every),
        "tools/failure_frequency": errors / (calls or 1),
        "tools/max_turns_ratio": fmean(each.finish_reason == "max_turns" for each in every),
        "tools/fault_ratio": fmean(bool(each.fault) for each in every),
        "tools/time": seconds / len(every),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return stdev(known) if len(known) > 1 else None
