"""Where GRPO's completions come from: the trained model itself, or vLLM with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from refine_core.errors import InputError, TransientError
from refine_core.inference.decoding import Sampled
from refine_core.inference.generator import Sampling
from refine_core.inference.local import LocalGenerator
from refine_core.inference.names import check_engine
from refine_core.inference.vllm import quieten
from refine_core.telemetry import meter
from refine_core.training.overrides import send_weights
from refine_core.training.settings import Grpo
from refine_core.training.setup import Setup
from refine_core.training.zero import whole_weights


class Sampler(Protocol):
    """All ranks call both methods together, even one that has no prompts."""

    def ready(self, trainer: Any) -> AbstractContextManager[None]: ...

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]: ...


class OwnSampler:
    def __init__(self, setup: Setup, model: Any, settings: Grpo) -> None:
        size = settings.batch_size // setup.team.ranks.count
        self._generator = LocalGenerator(model, setup.chat, size, heed=setup.team.heed_stop)
        self._spec, self._settings = setup.spec, settings

    def ready(self, trainer: Any) -> AbstractContextManager[None]:
        return whole_weights(trainer)

    def sample(
        self, trainer: Any, prompts: list[list[int]], seed: int, numbers: Sequence[int]
    ) -> list[Sampled]:
        limit, temperature = self._settings.max_completion_length, self._settings.temperature
        with self._spec.autocast():
            sampling = Sampling(limit, temperature, seed=seed)
            return self._generator.sample(prompts, sampling, numbers=numbers)


class VllmSampler:
    """TRL sends the weights, and corrects the loss for the small gap between the two engines.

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


def uses_vllm(setup: Setup, settings: Grpo) -> bool:
    quieten()
    if settings.vllm_mode == "colocate":
        return setup.spec.on_vllm
    if setup.spec.engine == "transformers":
        raise InputError("grpo.vllm_mode is server, but engine is transformers. Remove one.")
    check_engine("vllm", setup.spec.name)
    return True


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
