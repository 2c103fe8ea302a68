"""Requests to vLLM, and a Generator on an engine that this process starts on its own GPU."""

import gc
import math
import multiprocessing
import os
import random
import subprocess
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from refine_core.generation.decoding import Decoding, Row, Sampled, room
from refine_core.generation.loading import load_chat
from refine_core.generation.local import Advance, TokenGenerator
from refine_core.models.loading import (
    ModelSpec,
    context_length,
    device,
    load_configs,
    load_model,
    whole_location,
)
from refine_core.storage.hub import WEIGHTS_FOR_VLLM, download_model
from refine_core.storage.journal import Journal
from refine_core.telemetry import meter

# vLLM batches by itself. This many rows are stored together, and so are all that a kill can lose.
_MOST_ROWS = 1024
_GPU_SHARE = 0.85
# After its own 5, vLLM would kill an engine that is ending in good order, with a warning.
SHUTDOWN_SECONDS = 30
_CACHE = Path(os.environ.get("VLLM_CACHE_ROOT") or "~/.cache/vllm").expanduser()


@dataclass(frozen=True)
class Request:
    """One completion to sample."""

    prompt: list[int]
    sampling: dict[str, Any]
    """In vLLM's names, which its engine and its server share."""
    raw_logprobs: bool = False

    def sampled(self, ids: Sequence[int], logprobs: list[float]) -> Sampled:
        return Sampled(list(ids), logprobs, ids[-1] in self.sampling["stop_token_ids"])

    def for_engine(self, logprobs: bool) -> tuple[Any, Any]:
        """The prompt and the sampling parameters, as an engine in this process takes them."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return tokens_input(self.prompt), SamplingParams(
            **self.sampling,
            logprobs=0 if logprobs else None,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def read(self, output: Any) -> Sampled:
        """What such an engine gave for it."""
        drawn = zip(output.token_ids, output.logprobs or (), strict=bool(output.logprobs))
        return self.sampled(output.token_ids, [of[token].logprob for token, of in drawn])


class RequestGenerator(TokenGenerator):
    """What the Generators on vLLM share: each completion is a request with a seed of its own, and
    so does not depend on what the engine sampled before."""

    @abstractmethod
    def _run(self, requests: Sequence[Request], advance: Advance) -> list[Sampled]: ...

    def _decode(
        self, prompts: list[list[int]], how: Decoding, rngs: list[random.Random], advance: Advance
    ) -> list[Sampled]:
        rows = enumerate(zip(prompts, rngs, strict=True))
        return self._run([self.request(row, ids, how, rng) for row, (ids, rng) in rows], advance)

    def request(self, row: int, prompt: list[int], how: Decoding, rng: random.Random) -> Request:
        limit = how.limit(row, room(self._config, len(prompt)))
        sampling = {
            "max_tokens": limit,
            "min_tokens": min(how.min_tokens, limit),
            "temperature": how.temperature,
            "top_p": how.top_p,
            "top_k": how.top_k,
            # A server would take these two from the model's generation config.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": rng.getrandbits(31),
            "stop_token_ids": self._generation_config.eos_token_id,
        }
        return Request(prompt, sampling, how.raw_logprobs)

    def request_for(self, row: Row, how: Decoding) -> Request:
        own = replace(how, max_tokens=row.max_tokens, min_tokens=row.min_tokens)
        return self.request(0, row.ids, own, row.rng)


def engine_settings(spec: ModelSpec) -> dict[str, Any]:
    """In the job's precision, whatever dtype the model's files have."""
    return {
        "model": whole_location(spec),
        "dtype": spec.dtype_name,
        "generation_config": "vllm",
        "use_tqdm_on_load": False,
        "trust_remote_code": spec.trust_remote_code,
    }


def start_llm(spec: ModelSpec, **settings: Any) -> Any:
    quieten()
    from vllm import LLM

    download_model(whole_location(spec), WEIGHTS_FOR_VLLM)
    return LLM(**engine_settings(spec), **settings)


def run_requests(
    engine: Any, requests: Sequence[Request], advance: Advance, logprobs: bool = False
) -> list[Sampled]:
    """After each of the engine's steps, `advance` gets the count that ended, and may raise."""
    for row, request in enumerate(requests):
        engine.add_request(str(row), *request.for_engine(logprobs))
    done: dict[int, Sampled] = {}
    while engine.has_unfinished_requests():
        finished = {int(o.request_id): o.outputs[0] for o in engine.step() if o.finished}
        for row, output in finished.items():
            done[row] = requests[row].read(output)
            meter.add("tokens_total", len(output.token_ids), "sampled")
        advance(len(finished))
    return [done[row] for row in range(len(requests))]


class VllmGenerator(RequestGenerator):
    """The engine and the model for scoring take turns on the GPU. Each starts when first needed."""

    def __init__(self, spec: ModelSpec, journal: Journal) -> None:
        chat = load_chat(spec)
        super().__init__(chat, *load_configs(spec, chat), journal)
        self._spec, self._length = spec, 0
        self._engine: Any = None
        self._model: Any = None
        self._watch: subprocess.Popen[bytes] | None = None

    @property
    def model(self) -> Any:
        if self._model is None:
            self.close()
            self._model = load_model(self._spec, self.chat)
        return self._model

    def close(self) -> None:
        if self._engine:
            self._engine.engine_core.shutdown(timeout=SHUTDOWN_SECONDS)
        if self._watch:
            self._watch.communicate(b"closed\n")
        self._engine = self._model = self._watch = None
        self._length = 0
        gc.collect()
        torch.cuda.empty_cache()

    def _batch_size(self, rows: int) -> int:
        ranks = self.journal.ranks.count
        rounds = math.ceil(rows / (ranks * _MOST_ROWS))
        return math.ceil(rows / (ranks * rounds)) if rows else 1

    def _run(self, requests: Sequence[Request], advance: Advance) -> list[Sampled]:
        self._start(max(len(each.prompt) + each.sampling["max_tokens"] for each in requests))
        # Unlike a rollout engine, this one keeps vLLM's default, which is to give raw ones.
        return run_requests(self._engine, requests, advance, requests[0].raw_logprobs)

    def _start(self, tokens: int) -> None:
        """vLLM refuses to start unless one row of its longest length fits, so ask for no more."""
        if tokens <= self._length:
            return
        self.close()
        # In a process of its own, whose end frees the GPU for certain.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        # Compiled kernels are tied to their GPU's index, which vLLM leaves out of its cache's key.
        os.environ["VLLM_CACHE_ROOT"] = str(_CACHE / f"gpu-{(index := device().index or 0)}")
        others = set(multiprocessing.active_children())
        self._length = min(2 ** math.ceil(math.log2(tokens)), context_length(self._config))
        self._engine = start_llm(
            self._spec,
            max_model_len=self._length,
            gpu_memory_utilization=_GPU_SHARE,
            device_ids=[index],
        ).llm_engine
        self._watch = end_with_us(set(multiprocessing.active_children()) - others)


def end_with_us(
    processes: Iterable[multiprocessing.process.BaseProcess],
) -> subprocess.Popen[bytes]:
    """If this process is killed, vLLM's would keep the GPU. A line on its input ends the watch."""
    command = ["sh", "-c", 'read -r _ || kill -9 "$@"', "sh", *(str(p.pid) for p in processes)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    )


def quieten() -> None:
    """vLLM would send usage statistics, and log each step of its start to standard output."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    # It would be compiled at the start, though a request with a seed never uses it.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
