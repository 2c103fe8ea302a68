"""Choosing the Generator that samples a trained policy, with the sync that keeps it current."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from refine_core.config.training import Online
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.generation.local import LocalGenerator
from refine_core.generation.vllm import quieten
from refine_core.rollouts.sync.colocated import ColocatedGenerator
from refine_core.rollouts.sync.weights import PolicyGenerator, PolicyWeights


@dataclass(frozen=True)
class Engine:
    """All ranks enter `synced` and call `generator.sample` together, even one without prompts."""

    generator: LocalGenerator | PolicyGenerator
    synced: Callable[[int], AbstractContextManager[None]]
    """Within it, the generator has the weights of that version, which is the count of steps."""
    is_exact: bool
    """Whether its log-probabilities are the trained model's own, but for rounding."""


def open_engine(
    policy: PolicyWeights, chat: Chat, settings: Online, stage: str, longest: int, scratch: Path
) -> Engine:
    """`longest` bounds the tokens of a prompt with its completion."""
    spec, rank_group = policy.spec, policy.rank_group
    vllm: PolicyGenerator
    if settings.vllm_mode == "server":
        if spec.engine == "transformers":
            raise InputError(
                f"{stage}.vllm_mode is server, but engine is transformers. Remove one."
            )
        spec.check_vllm()
        quieten()
        from refine_core.rollouts.sync.server import ServerGenerator  # `requests` comes with vLLM.

        vllm = ServerGenerator(policy, chat, settings, scratch)
    elif spec.on_vllm:
        vllm = ColocatedGenerator(policy, chat, settings, longest)
    else:
        size = settings.batch_size // rank_group.ranks.count
        own = LocalGenerator(policy.model, chat, size, check_stop=rank_group.raise_if_stopping)
        return Engine(own, lambda _: policy.full_weights(), is_exact=True)
    return Engine(vllm, vllm.synced, is_exact=False)
