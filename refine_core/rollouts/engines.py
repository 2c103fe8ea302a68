"""The Generator that samples a trained policy, and the weight sync that keeps it current."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from refine_core.config.training import Online
from refine_core.distributed import RankGroup
from refine_core.generation.chat import Chat
from refine_core.generation.local import LocalGenerator, TokenGenerator
from refine_core.models.loading import ModelSpec


class PolicyWeights(Protocol):
    """The trained weights, as a training backend offers them."""

    model: Any
    spec: ModelSpec
    rank_group: RankGroup

    def full_weights(self) -> AbstractContextManager[None]: ...

    def gather(self, weight: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Engine:
    """All ranks enter `synced` and call `generator.sample` together, even one without prompts."""

    generator: TokenGenerator
    synced: Callable[[int], AbstractContextManager[None]]
    """Within it, the generator has the weights of that version, which is the count of steps."""
    is_exact: bool
    """Whether its log-probabilities are the trained model's own, but for rounding."""


def open_engine(
    policy: PolicyWeights, chat: Chat, settings: Online, stage: str, longest: int, scratch: Path
) -> Engine:
    """`longest` bounds the tokens of a prompt with its completion."""
    rank_group = policy.rank_group
    size = settings.batch_size // rank_group.ranks.count
    generator = LocalGenerator(policy.model, chat, size, check_stop=rank_group.raise_if_stopping)
    return Engine(generator, lambda _: policy.full_weights(), is_exact=True)
