"""Where a trainer's completions come from: the trained model itself, or vLLM with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

from refine_core.config.environment import SERVER_PATIENCE, seconds
from refine_core.config.job import Endpoint
from refine_core.config.training import Online
from refine_core.data.records import Problem
from refine_core.errors import InputError, TransientError
from refine_core.generation.chat import Chat
from refine_core.generation.decoding import Decoding, Sampled, room, row_rng
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.generation.vllm import Request, quieten, run_requests, seeded_request
from refine_core.models.loading import device
from refine_core.telemetry import meter
from refine_core.training.overrides import awake_engine, send_weights
from refine_core.training.setup import Setup
from refine_core.training.zero import whole_weights

_SERVER_SECONDS = 240.0
# Each holds a socket, and a process may often have no more than 1,024 open files.
_SERVER_REQUESTS = 512


class Sampler(Protocol):
    """All ranks call both methods together, even one that has no prompts."""

    def ready(self, trainer: Any) -> AbstractContextManager[None]: ...

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]: ...


class OwnSampler:
    def __init__(self, setup: Setup, model: Any, settings: Online, min_tokens: int = 0) -> None:
        size = settings.batch_size // setup.rank_group.ranks.count
        self._generator = LocalGenerator(
            model, setup.chat, size, check_stop=setup.rank_group.raise_if_stopping
        )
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
    """TRL sends the weights. The loss is corrected for the small gap between the two engines."""

    def __init__(self, setup: Setup, settings: Online, min_tokens: int = 0) -> None:
        self._rank_group, self._config = setup.rank_group, setup.spec.config
        self._is_served = settings.vllm_mode == "server"
        self._how = Decoding(
            settings.max_completion_length, settings.temperature, min_tokens=min_tokens
        )

    def ready(self, trainer: Any) -> AbstractContextManager[None]:
        send_weights(trainer)
        return nullcontext()

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]:
        ends = trainer.eos_token_ids
        requests = [
            seeded_request(prompt, self._how, row_rng(seed, number), self._config, ends)
            for prompt, number in zip(prompts, numbers, strict=True)
        ]
        if self._is_served:
            return self._on_server(trainer, requests)
        with awake_engine(trainer) as engine:
            # What an evaluation left there would round differently from a resumed run's.
            engine.reset_prefix_cache()
            return run_requests(engine, requests, self._advance, logprobs=True)

    def _advance(self, _: float) -> None:
        meter.made_progress()
        self._rank_group.raise_if_stopping()

    def _on_server(self, trainer: Any, requests: list[Request]) -> list[Sampled]:
        """The first rank asks for all, since the server may listen on its machine only."""
        everyones = self._rank_group.gather(requests)

        def ask() -> list[Sampled]:
            client, every = trainer.vllm_generation.vllm_client, [*chain(*everyones)]
            url, at_once = f"{client.base_url}/v1", min(len(every), _SERVER_REQUESTS)
            # A rollout server has no key, and must not learn that of the judges.
            endpoint = Endpoint(model=client.model, url=url, concurrency=at_once, api_key_env=None)
            return EndpointGenerator(endpoint).sample(every)

        start = sum(map(len, everyones[: self._rank_group.ranks.rank]))
        return self._rank_group.from_lead(ask)[start : start + len(requests)]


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
    except NotImplementedError:
        if device().type == "cuda":
            raise
        raise InputError(
            "vllm_mode is server, and weights reach a server only from a GPU, which this machine "
            "lacks. Set vllm_mode to colocate."
        ) from None
