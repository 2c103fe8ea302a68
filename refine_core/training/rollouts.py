"""Sampling and scoring for GRPO, on training prompts and on held-out ones."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from refine_core.data.records import Problem
from refine_core.inference.decoding import Sampled
from refine_core.inference.generator import Sampling
from refine_core.inference.local import LocalGenerator
from refine_core.inference.models import ModelSpec
from refine_core.telemetry.progress import warn
from refine_core.training.monitor import Evaluation
from refine_core.training.rewards import Reward, Rollouts, Scores, total
from refine_core.training.settings import Grpo

_TIED_STREAK = 5
_CLIPPED_SHARE = 0.5


class Roller:
    def __init__(
        self, generator: LocalGenerator, spec: ModelSpec, reward: Reward, settings: Grpo, seed: int
    ) -> None:
        self._generator, self._spec, self._reward = generator, spec, reward
        self._settings, self._seed = settings, seed
        self._tied_streak = 0
        self._warnings = Counter[str]()

    def for_training(self, problems: Sequence[Problem], trainer: Any) -> dict[str, Any]:
        """Return what TRL's `rollout_func` must, and each completion's reward `parts`."""
        step = trainer.state.global_step
        trainer.model.eval()
        prompts, samples, _, scores = self._roll(problems, step + 1, trainer.state)
        trainer.model.train()
        totals = [total(parts, self._reward.weights) for parts in scores.parts]
        self._watch(totals, samples)
        return {
            "prompt_ids": prompts,
            "completion_ids": [sample.ids for sample in samples],
            "logprobs": [sample.logprobs for sample in samples],
            "parts": scores.parts,
            "metrics": {"unscored": totals.count(None) / len(totals), **scores.metrics},
        }

    def evaluate(self, problems: Sequence[Problem], trainer_state: Any) -> Evaluation:
        """Every evaluation uses one seed, so that two differ by the weights alone."""
        _, samples, texts, scores = self._roll(problems, 0, trainer_state)
        totals = [total(parts, self._reward.weights) for parts in scores.parts]
        metrics = {
            "reward": _mean(totals),
            **{
                f"rewards/{name}/mean": _mean(parts[name] for parts in scores.parts)
                for name in self._reward.weights
            },
            "completions/clipped_ratio": _mean(not sample.ended for sample in samples),
            "unscored": _mean(value is None for value in totals),
            **scores.metrics,
        }
        shown = [
            {"id": p.id, "question": p.question, "gold": p.gold, "response": text, "reward": value}
            for p, text, value in zip(problems, texts, totals, strict=True)
        ]
        return Evaluation(metrics, shown[: self._settings.eval_samples])

    def _roll(
        self, problems: Sequence[Problem], draw: int, trainer_state: Any
    ) -> tuple[list[list[int]], list[Sampled], list[str], Scores]:
        chat, settings = self._generator.chat, self._settings
        rendered = [chat.render(problem.prompt) for problem in problems]
        prompts = [chat.encode(text) for text in rendered]
        # torch's CPU generator reads 32 bits of a seed.
        seed = (self._seed * 1_000_003 + draw) % 2**32
        sampling = Sampling(settings.max_completion_length, settings.temperature, seed=seed)
        with self._spec.autocast():
            samples = self._generator.sample(prompts, sampling)
        texts = [chat.reply(text, s.content) for text, s in zip(rendered, samples, strict=True)]
        rollouts = Rollouts(problems, texts, [sample.ids for sample in samples], trainer_state)
        return prompts, samples, texts, self._reward.score(rollouts)

    def _watch(self, totals: Sequence[float | None], samples: Sequence[Sampled]) -> None:
        size, limit = self._settings.num_generations, self._settings.max_completion_length
        groups = [set(totals[i : i + size]) - {None} for i in range(0, len(totals), size)]
        self._tied_streak = self._tied_streak + 1 if all(len(g) < 2 for g in groups) else 0
        if self._tied_streak == _TIED_STREAK:
            self._warn(
                "tied",
                f"for {_TIED_STREAK} steps, all completions of each prompt got the same reward, so "
                "nothing was learned. Check the rewards, or raise grpo.temperature or "
                "grpo.num_generations.",
            )
        clipped = fmean(not sample.ended for sample in samples)
        if clipped >= _CLIPPED_SHARE:
            self._warn(
                "clipped",
                f"{clipped:.0%} of the completions were cut off. "
                f"Raise grpo.max_completion_length, now {limit}.",
            )
        if unscored := totals.count(None):
            self._warn("unscored", f"{unscored} completions are unscored, and get no advantage.")

    def _warn(self, kind: str, message: str) -> None:
        """Repeat a warning ever more rarely."""
        self._warnings[kind] += 1
        if self._warnings[kind] in (1, 10, 100, 1000):
            warn(f"grpo: {message}")


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
