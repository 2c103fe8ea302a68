"""Sampling for the gateway with vLLM, which batches requests as they come and opens no port."""

import multiprocessing
import os
import random
import threading
import uuid
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from refine_core.errors import InputError, RefineError
from refine_core.generation.decoding import Decoding, Sampled
from refine_core.generation.local import TokenGenerator
from refine_core.generation.vllm import (
    SHUTDOWN_SECONDS,
    VllmGenerator,
    end_with_us,
    engine_settings,
    quieten,
)
from refine_core.models.loading import ModelSpec
from refine_core.storage.journal import UNKEPT

# They say where and how fast the model runs. Of vLLM's hundreds of others, many change what it
# samples, and each release adds some.
_ALLOWED = {
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "device_ids"),
    *("enable_expert_parallel", "distributed_executor_backend", "disable_custom_all_reduce"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("cpu_offload_gb", "block_size", "enable_prefix_caching", "enable_chunked_prefill"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "async_scheduling"),
    *("enforce_eager", "max_cudagraph_capture_size", "attention_backend"),
    *("trust_remote_code", "disable_log_stats"),
}


class VllmSampler:
    def __init__(self, generator: VllmGenerator, engine: Any) -> None:
        """The generator only writes the requests, and never starts an engine of its own."""
        self.generator: TokenGenerator = generator
        self._request, self._engine = generator.request, engine
        self.batch_size: int = engine.scheduler_config.max_num_seqs
        generator.max_length = engine.model_config.max_model_len

    @property
    def is_alive(self) -> bool:
        return not self._engine.errored

    async def sample(self, prompt: list[int], how: Decoding, rng: random.Random) -> Sampled:
        request = self._request(0, prompt, how, rng)
        outputs = self._engine.generate(*request.for_engine(logprobs=True), uuid.uuid4().hex)
        *_, last = [output async for output in outputs]
        return request.read(last.outputs[0])


@asynccontextmanager
async def open_sampler(spec: ModelSpec, arguments: Sequence[str]) -> AsyncIterator[VllmSampler]:
    quieten()
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    given = parse_arguments(arguments, spec.dtype_name)
    spec = replace(spec, trust_remote_code=given.trust_remote_code)
    spec.check_vllm()
    generator = VllmGenerator(spec, UNKEPT)
    vars(given).update(engine_settings(spec))
    with _ending_with_us() as started:
        try:
            engine = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(given))
        except Exception as error:  # vLLM's errors here have no common base class.
            raise RefineError(f"vLLM did not start: {error}") from None
        started()
        try:
            # Else the first requests would ask it, and wait for ever if the engine died meanwhile.
            await engine.get_supported_tasks()
            yield VllmSampler(generator, engine)
        finally:
            engine.shutdown(timeout=SHUTDOWN_SECONDS)
            # Its `__del__` would call this again as Python exits, and print a traceback.
            engine.shutdown = lambda: None


def parse_arguments(arguments: Sequence[str], dtype: str) -> Namespace:
    """`dtype` is the audit's, which is the only one that may be named."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="refine serve --abstain --", usage="%(prog)s ARGUMENT...")
    AsyncEngineArgs.add_cli_args(parser).set_defaults(dtype=dtype)
    given: Namespace = parser.parse_args([*arguments])
    for name, default in vars(parser.parse_args([])).items():
        if name not in _ALLOWED and getattr(given, name) != default:
            flag = "--" + name.replace("_", "-")
            raise InputError(
                f"With --abstain, vLLM must sample as the audit did, in {dtype}, so it takes only "
                f"arguments about memory, batches and devices. Leave out {flag}."
            )
    return given


@contextmanager
def _ending_with_us() -> Iterator[Callable[[], None]]:
    """Watch each process from its start, since loading takes minutes. Call the result after it."""
    known, loaded = set(multiprocessing.active_children()), threading.Event()
    watches = []

    def look() -> None:
        while not loaded.wait(0.1):
            if new := set(multiprocessing.active_children()) - known:
                watches.append((new, end_with_us(new)))
                known.update(new)

    (thread := threading.Thread(target=look, daemon=True)).start()
    try:
        yield loaded.set
    finally:
        loaded.set()
        thread.join()
        # Without a line, a watch kills what is left, as after SIGTERM during the start.
        for processes, watch in watches:
            watch.communicate(b"" if any(each.is_alive() for each in processes) else b"closed\n")
