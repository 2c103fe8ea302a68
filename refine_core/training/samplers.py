"""Where a trainer's completions come from: the trained model itself, or vLLM with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from refine_core.data.records import Problem
from refine_core.environment import SERVER_PATIENCE, seconds
from refine_core.errors import InputError, TransientError
from refine_core.inference.chat import Chat
from refine_core.inference.decoding import Sampled, room
from refine_core.inference.generator import Sampling
from refine_core.inference.local import LocalGenerator
from refine_core.inference.vllm import quieten
from refine_core.telemetry import meter
from refine_core.training.overrides import send_weights
from refine_core.training.settings import Online
from refine_core.training.setup import Setup
from refine_core.training.zero import whole_weights

_SERVER_SECONDS = 240.0


class Sampler(Protocol):
    """All ranks call both methods together, even one that has no prompts."""

    def ready(self, trainer: Any) -> AbstractContextManager[None]: ...

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]: ...


class OwnSampler:
    def __init__(self, setup: Setup, model: Any, settings: Online, min_tokens: int = 0) -> None:
        size = settings.batch_size // setup.team.ranks.count
        self._generator = LocalGenerator(model, setup.chat, size, heed=setup.team.heed_stop)
        self._spec = setup.spec
        self._sampling = Sampling(
            settings.max_completion_length, settings.temperature, min_tokens=min_tokens
        )

    def ready(self, trainer: Any) -> AbstractContextManager[None]:
        return whole_weights(trainer)

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]:
        with self._spec.autocast():
            sampling = replace(self._sampling, seed=seed)
            return self._generator.sample(prompts, sampling, numbers=numbers)


class VllmSampler:
    """TRL sends the weights. The loss is corrected for the small gap between the two engines.

    It draws on vLLM's own random numbers, and cannot be interrupted within a batch.
    """

    def ready(self, trainer: Any) -> AbstractContextManager[None]:
        send_weights(trainer)
        return nullcontext()

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]:
        _, rows, logprobs, *_ = trainer.vllm_generation.generate(prompts, None, num_generations=1)
        meter.add("tokens_total", sum(map(len, rows)), "sampled")
        return [
            Sampled(list(ids), [top[0] for top in tops], ids[-1] in trainer.eos_token_ids)
            for ids, tops in zip(rows, logprobs, strict=True)
        ]


def uses_vllm(setup: Setup, settings: Online) -> bool:
    quieten()
    if settings.vllm_mode == "colocate":
        return setup.spec.on_vllm
    if setup.spec.engine == "transformers":
        raise InputError(
            f"{setup.context.stage}.vllm_mode is server, but engine is transformers. Remove one."
        )
    setup.spec.check_vllm()
    return True


def server_patience() -> float:
    return seconds(SERVER_PATIENCE, _SERVER_SECONDS)


def longest_row(config: Any, chat: Chat, problems: Sequence[Problem], settings: Online) -> int:
    """Fails now, and not hours in, if a prompt leaves no room for an answer."""
    longest = max(len(chat.encode(chat.render(problem.prompt))) for problem in problems)
    return longest + min(settings.max_completion_length, room(config, longest))


@contextmanager
def server_faults(arguments: Any) -> Iterator[None]:
    """A rollout server that is away may come back, so the run is to be restarted."""
    if arguments.vllm_mode != "server":
        yield
        return
    from requests import RequestException  # It comes with vLLM.

    try:
        yield
    except (ConnectionError, RequestException) as error:
        raise TransientError(
            f"The vLLM server at {arguments.vllm_server_base_url} gave no answer: {error}\n"
            "Check that it is up, then run again."
        ) from None
