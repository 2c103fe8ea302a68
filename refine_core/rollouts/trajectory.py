"""The record of one episode, from the sampler to the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from refine_core.data.records import Message, Problem
from refine_core.models.labels import IGNORED, Labelled
from refine_core.rollouts.episode import FinishReason


class ToolUsage(NamedTuple):
    calls: int
    errors: int
    seconds: float


class Span(NamedTuple):
    """The tokens that state a confidence, which GRPO gives an advantage of their own."""

    tokens: range
    """Places among the model's own tokens."""
    reward: float
    other_reward: float
    """Of all other tokens. It does not depend on what the span states."""


@dataclass(frozen=True)
class Trajectory:
    """Its tokens are those that were sampled: text is never tokenised a second time."""

    problem: Problem
    token_ids: list[int]
    loss_mask: list[bool]
    """For each token, whether the model wrote it."""
    logprobs: list[float]
    """The sampler's, for each of the model's tokens."""
    values: list[float]
    """The value head's, for the same tokens, if the sampler had one."""
    policy_versions: list[int]
    """For each of the model's turns, how many steps the policy that began it had been trained."""
    messages: Sequence[Message]
    finish_reason: FinishReason
    rewards: Mapping[str, float | None]
    """By name. One is None where it does not apply, and all are if scoring failed."""
    reward: float | None
    """Their weighted sum, or None if it is unscored."""
    tool_usage: ToolUsage
    fault: str | None
    """What ended it that is not the model's doing. It is then unscored, and may have no token."""
    span: Span | None = None

    @property
    def reward_outside_span(self) -> float | None:
        return self.span.other_reward if self.span else self.reward

    @property
    def reward_in_span(self) -> float | None:
        return self.span.reward if self.span else None

    @property
    def completion_ids(self) -> list[int]:
        return [*compress(self.token_ids, self.loss_mask)]

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def turns(self) -> Sequence[Message]:
        """What follows the prompt."""
        return self.messages[len(self.problem.context) + 1 :]

    @property
    def text(self) -> str:
        """The model's last reply."""
        return str(self.turns[-1]["content"]) if self.turns else ""

    @property
    def labelled(self) -> Labelled:
        pairs = zip(self.token_ids, self.loss_mask, strict=True)
        return self.token_ids, [token if is_own else IGNORED for token, is_own in pairs]
