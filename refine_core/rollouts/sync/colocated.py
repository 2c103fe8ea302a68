"""Rollouts on a vLLM engine in each rank's own process, beside training."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch

from refine_core.config.ranks import reserve_port
from refine_core.config.training import Online
from refine_core.generation.chat import Chat
from refine_core.generation.decoding import Autocast, Decoding, Row, Sampled, Sampler, enqueue
from refine_core.generation.local import Advance
from refine_core.generation.vllm import Request, run_requests, start_llm
from refine_core.models.loading import device
from refine_core.rollouts.sync.weights import (
    PolicyGenerator,
    PolicyWeights,
    named_weights,
    stream_weights,
)
from refine_core.telemetry import meter

# With its default, vLLM would set so much memory aside for one pass that none is left for a cache.
_TOKENS_AT_ONCE = 4096


class ColocatedGenerator(PolicyGenerator):
    """In sleep mode the engine holds neither weights nor a cache outside `synced`."""

    def __init__(self, policy: PolicyWeights, chat: Chat, settings: Online, longest: int) -> None:
        super().__init__(policy, chat)
        self.max_length = longest
        self._sleeps = settings.vllm_enable_sleep_mode
        self._version: int | None = None
        ranks = policy.rank_group.ranks
        # vLLM joins the ranks' process group, or starts one from these if there is none.
        place = {"RANK": ranks.rank, "LOCAL_RANK": ranks.local, "WORLD_SIZE": ranks.count}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", str(reserve_port()))
        # New weights are then written in place, and one that is missing is an error.
        os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
        rows = self._rows = settings.batch_size // ranks.count
        self._llm = start_llm(
            policy.spec,
            distributed_executor_backend="external_launcher",
            seed=ranks.rank,
            gpu_memory_utilization=settings.vllm_gpu_memory_utilization,
            max_model_len=longest,
            max_num_seqs=rows,
            max_num_batched_tokens=max(rows, min(_TOKENS_AT_ONCE, rows * longest)),
            logprobs_mode="processed_logprobs",
            language_model_only=True,  # The policy may lack the vision tower of its files.
            # On a CPU, vLLM refuses to start in sleep mode, though it takes the calls.
            enable_sleep_mode=self._sleeps and device().type == "cuda",
            # It would cap torch's allocator for the whole process, training included.
            enable_extensible_kv_cache=False,
        )
        atexit.register(stop_vllm, self._llm)
        self._rest()
        policy.rank_group.gather(None)  # A start takes minutes, and not as many on each rank.

    @contextmanager
    def synced(self, version: int) -> Iterator[None]:
        if self._sleeps:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["weights"])
        if version != self._version:
            self._send_weights()
            self._version = version
        if self._sleeps:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
        yield
        self._rest()

    def sampler(self, how: Decoding, autocast: Autocast) -> Sampler:
        return _EngineSampler(self._llm, self._rows, partial(self.request_for, how=how))

    def _send_weights(self) -> None:
        """Unlike a model's `load_weights`, this also redoes what its kernels derive from them."""
        weights = named_weights(stream_weights(self._policy, self._llm.model_config.dtype))
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    def _rest(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=2)
            self._version = None

    def _run(self, requests: Sequence[Request], advance: Advance) -> list[Sampled]:
        def on_step(ended: float) -> None:
            self._policy.rank_group.raise_if_stopping()
            advance(ended)

        # Even with the same weights: what an evaluation left there would round differently from a
        # resumed run's.
        self._llm.reset_prefix_cache()
        with torch.autocast(device().type, enabled=False):  # vLLM chooses its own dtypes.
            return run_requests(self._llm.llm_engine, requests, on_step, logprobs=True)


class _EngineSampler:
    """Rows queue here and not in the engine, so that it is known which weights begin each."""

    is_remote = False

    def __init__(self, llm: Any, rows: int, request: Callable[[Row], Request]) -> None:
        self._engine, self._rows, self._request = llm.llm_engine, rows, request
        self._waiting, self._numbers, self._version = list[Row](), count(), 0
        self._open: dict[str, tuple[Row, Request]] = {}

    def submit(self, row: Row) -> None:
        enqueue(self._waiting, row)

    def running(self, version: int) -> AbstractContextManager[None]:
        if version != self._version:
            self._engine.reset_prefix_cache(reset_running_requests=True)
            self._version = version
        return nullcontext()

    def step(self) -> list[Row]:
        while self._waiting and len(self._open) < self._rows:
            row, name = self._waiting.pop(0), str(next(self._numbers))
            row.version, request = self._version, self._request(row)
            self._engine.add_request(name, *request.for_engine(logprobs=True))
            self._open[name] = row, request
        ended = []
        for output in (each for each in self._engine.step() if each.finished):
            row, request = self._open.pop(output.request_id)
            row.result = request.read(output.outputs[0])
            meter.add("tokens_total", len(row.result.ids), "sampled")
            ended.append(row)
        meter.made_progress()
        return ended

    def close(self) -> None:
        self._engine.abort_request([*self._open])


def stop_vllm(llm: Any) -> None:
    """For the exit, when the stage's outcome is safe. This also destroys torch's process groups."""
    if llm.llm_engine.is_sleeping():  # On CUDA, vLLM would free its memory a second time.
        llm.wake_up()
    llm.llm_engine.engine_core.shutdown()
