"""Sampling and scoring for GRPO and PPO, on training prompts and on held-out ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from refine_core.config.training import Grpo, Online
from refine_core.data.records import Problem
from refine_core.generation.decoding import Sampled
from refine_core.rollouts.rewards import Reward, Rollouts, Scores, total
from refine_core.telemetry import meter
from refine_core.telemetry.progress import warn
from refine_core.training.history import Evaluation
from refine_core.training.reward_watch import RewardWatch
from refine_core.training.samplers import Sampler
from refine_core.training.setup import Setup

_TIED_STREAK = 5
_CLIPPED_SHARE = 0.5


@dataclass(frozen=True)
class Rolled:
    """The completions of one rank, or of all."""

    prompts: list[list[int]]
    samples: list[Sampled]
    texts: list[str]
    scores: Scores


class Roller:
    """Each rank samples and scores a run of consecutive rows, and then learns of the others'."""

    def __init__(
        self,
        setup: Setup,
        sampler: Sampler,
        reward: Reward,
        settings: Online,
        problems: Sequence[Problem],
    ) -> None:
        self.reward_watch = RewardWatch(setup, reward, problems)
        self._rank_group, self._chat, self._seed = (
            setup.rank_group,
            setup.chat,
            setup.context.job.seed,
        )
        self._sampler, self._reward, self._settings = sampler, reward, settings
        self._stage = setup.context.stage
        self._warnings = Counter[str]()

    def evaluate(self, problems: Sequence[Problem], trainer: Any, state: Any) -> Evaluation:
        """All evaluations use one seed, and so differ by the weights alone."""
        whole = self.roll(problems, 0, trainer, state)
        totals = self.totals(whole)
        shown = [
            {"id": p.id, "question": p.question, "gold": p.gold, "response": text, "reward": value}
            for p, text, value in zip(problems, whole.texts, totals, strict=True)
        ]
        return Evaluation(self.figures(whole), shown[: self._settings.eval_samples])

    def totals(self, rolled: Rolled) -> list[float | None]:
        return [total(parts, self._reward.weights) for parts in rolled.scores.parts]

    def figures(self, rolled: Rolled) -> dict[str, float | None]:
        totals = self.totals(rolled)
        return {
            "reward": _mean(totals),
            **{
                f"rewards/{name}/mean": _mean(parts[name] for parts in rolled.scores.parts)
                for name in self._reward.weights
            },
            "completions/clipped_ratio": _mean(not sample.ended for sample in rolled.samples),
            "unscored": _mean(value is None for value in totals),
            **rolled.scores.means,
        }

    def roll(
        self, problems: Sequence[Problem], draw: int, trainer: Any, state: Any, scored: bool = True
    ) -> Rolled:
        """All ranks give the same problems, and get all completions."""
        ranks = self._rank_group.ranks
        start, end = (len(problems) * r // ranks.count for r in (ranks.rank, ranks.rank + 1))
        return joined(self._roll(problems[start:end], start, draw, trainer, state, scored))

    def _roll(
        self,
        problems: Sequence[Problem],
        first_row: int,
        draw: int,
        trainer: Any,
        state: Any,
        scored: bool = True,
    ) -> list[Rolled]:
        """Draw 0 is an evaluation's."""
        chat, seed = self._chat, self._seed * 1_000_003 + draw
        phases = ("sample", "reward") if draw else ("evaluate", "evaluate")

        def roll() -> Rolled:
            rendered = [chat.render(problem.prompt) for problem in problems]
            prompts = [chat.encode(text) for text in rendered]
            numbers = range(first_row, first_row + len(prompts))
            samples = self._sampler.sample(trainer, prompts, seed, numbers)
            texts = [chat.reply(text, s.content) for text, s in zip(rendered, samples, strict=True)]
            rollouts = Rollouts(problems, texts, [sample.ids for sample in samples], state)
            with meter.phase(phases[1]):
                scores = self._reward.score(rollouts) if problems and scored else Scores([])
            return Rolled(prompts, samples, texts, scores)

        with meter.phase(phases[0]), self._sampler.ready(trainer):
            return self._rank_group.together(roll)

    def watch(self, rolled: Rolled, state: Any) -> None:
        ids = [sample.ids for sample in rolled.samples]
        self.reward_watch.observe(Rollouts([], rolled.texts, ids, state), rolled.scores.parts)
        totals, samples, limit = (
            self.totals(rolled),
            rolled.samples,
            self._settings.max_completion_length,
        )
        clipped = fmean(not sample.ended for sample in samples)
        if clipped >= _CLIPPED_SHARE:
            self._warn(
                "clipped",
                f"{clipped:.0%} of the completions were cut off. "
                f"Raise {self._stage}.max_completion_length, now {limit}.",
            )
        if unscored := totals.count(None):
            self._warn("unscored", f"{unscored} completions are unscored, and get no advantage.")

    def _warn(self, kind: str, message: str) -> None:
        """Repeat a warning ever more rarely."""
        self._warnings[kind] += 1
        if self._warnings[kind] in (1, 10, 100, 1000):
            warn(f"{self._stage}: {message}")


class GroupRoller(Roller):
    """For GRPO."""

    def __init__(
        self,
        setup: Setup,
        sampler: Sampler,
        reward: Reward,
        settings: Grpo,
        problems: Sequence[Problem],
    ) -> None:
        super().__init__(setup, sampler, reward, settings, problems)
        self._grpo, self._tied_streak = settings, 0

    def for_training(self, problems: Sequence[Problem], trainer: Any) -> dict[str, Any]:
        """Return what TRL's `rollout_func` must, and each completion's reward `parts`."""
        state, rank = trainer.state, self._rank_group.ranks.rank
        first = rank * len(problems)
        trainer.model.eval()
        everyones = self._roll(problems, first, state.global_step + 1, trainer, state)
        trainer.model.train()
        own, whole = everyones[rank], joined(everyones)
        totals = self.totals(whole)
        size = self._grpo.num_generations
        ties = [len(set(totals[i : i + size]) - {None}) < 2 for i in range(0, len(totals), size)]
        self.watch(whole, state)
        self._watch_ties(ties)
        tokens = sum(map(len, own.prompts)) + sum(len(sample.ids) for sample in own.samples)
        meter.add("tokens_total", tokens * self._grpo.num_iterations, "trained")
        return {
            "prompt_ids": own.prompts,
            "completion_ids": [sample.ids for sample in own.samples],
            "logprobs": [sample.logprobs for sample in own.samples],
            "tied": [ties[row // size] for row in range(first, first + len(problems))],
            "parts": own.scores.parts,
            "metrics": {"unscored": totals.count(None) / len(totals), **whole.scores.means},
        }

    def _watch_ties(self, ties: Sequence[bool]) -> None:
        self._tied_streak = self._tied_streak + 1 if all(ties) else 0
        if self._tied_streak == _TIED_STREAK:
            self._warn(
                "tied",
                f"for {_TIED_STREAK} steps, all completions of each prompt got the same reward, so "
                "nothing was learned. Check the rewards, or raise grpo.temperature or "
                "grpo.num_generations.",
            )


def joined(everyones: Sequence[Rolled]) -> Rolled:
    logged: dict[str, list[float]] = defaultdict(list)
    for rolled in everyones:
        for name, values in rolled.scores.metrics.items():
            logged[name] += values
    return Rolled(
        [prompt for rolled in everyones for prompt in rolled.prompts],
        [sample for rolled in everyones for sample in rolled.samples],
        [text for rolled in everyones for text in rolled.texts],
        Scores([parts for rolled in everyones for parts in rolled.scores.parts], logged),
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
