"""From a batch of scored completions to what PPO's loss needs of each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from refine_core.config.training import Ppo
from refine_core.generation.decoding import Sampled
from refine_core.models.labels import Labelled, continued
from refine_core.training.history import LOGPROB_GAP
from refine_core.training.ppo import maths
from refine_core.training.ppo.policy import Policy
from refine_core.training.samplers import Sampler
from refine_core.training.setup import Setup
from refine_core.training.zero import whole_weights

# The most that a token's weight is raised for the gap between vLLM and the trainer, as in TRL.
_MOST_CORRECTION = 3.0


@dataclass
class Traced(Sampled):
    """`logprobs` and `values` are the trained model's."""

    drawn: list[float] = field(default_factory=list)
    """The log-probabilities of whatever sampled it."""
    reference: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Experience:
    """Each tensor has one number for each token of the completion."""

    row: Labelled
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Reference:
    """The model as it was before training: a frozen copy, or with LoRA the same weights."""

    def __init__(self, model: Any, copy: Any | None) -> None:
        self._model, self._copy = model, copy

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        with self._model.disable_adapter() if self._copy is None else nullcontext():
            yield self._model if self._copy is None else self._copy


class TracingSampler:
    """While it `traces`, it adds what a sampler does not know of its completions."""

    def __init__(
        self, inner: Sampler, setup: Setup, policy: Policy, reference: Reference | None
    ) -> None:
        self._inner, self._setup, self._policy, self._reference = inner, setup, policy, reference
        self.traces = False

    @contextmanager
    def ready(self, trainer: Any) -> Iterator[None]:
        with self._inner.ready(trainer), whole_weights(trainer), self._setup.spec.autocast():
            yield

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]:
        samples = self._inner.sample(trainer, prompts, seed, numbers)
        if not self.traces:
            return samples
        rows = [continued(prompt, s.ids) for prompt, s in zip(prompts, samples, strict=True)]
        own, size = [(s.logprobs, s.values) for s in samples], self._setup.micro_batch
        if not all(sample.values for sample in samples):
            own = self._policy.score(trainer.model, rows, size)
        before = own
        if self._reference:
            with self._reference() as model:
                before = self._policy.score(model, rows, size)
        return [
            Traced(s.ids, logprobs, s.ended, values, s.logprobs, reference)
            for s, (logprobs, values), (reference, _) in zip(samples, own, before, strict=True)
        ]


def experiences(
    prompts: Sequence[list[int]], samples: Sequence[Traced], rewards: Sequence[float], how: Ppo
) -> tuple[list[Experience], dict[str, float]]:
    """Return them, and figures for the log. Every rank does this alike, for the whole batch."""
    old, drawn, reference, values = (
        [torch.tensor(getattr(sample, name), dtype=torch.float64) for sample in samples]
        for name in ("logprobs", "drawn", "reference", "values")
    )
    earned = [
        maths.token_rewards(*each, how.kl_coef)
        for each in zip(old, reference, rewards, strict=True)
    ]
    if how.whiten_rewards:
        earned = maths.whiten(earned, keep_mean=True)
    estimates = [maths.gae(*each, how.gamma, how.lam) for each in zip(earned, values, strict=True)]
    advantages, returns = maths.whiten([a for a, _ in estimates]), [r for _, r in estimates]
    made = []
    for i, sample in enumerate(samples):
        correction = (old[i] - drawn[i]).exp().clamp(max=_MOST_CORRECTION)
        parts = (old[i], values[i], advantages[i] * correction, returns[i])
        made.append(Experience(continued(prompts[i], sample.ids), *(x.float() for x in parts)))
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
