"""Sampling for the gateway with transformers: whatever waits becomes the next batch."""

import asyncio
import random
from argparse import ArgumentParser
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from copy import copy
from dataclasses import dataclass, replace

from refine_core.errors import InputError, excerpt
from refine_core.generation.decoding import Decoding, Sampled, decode
from refine_core.generation.local import LocalGenerator, TokenGenerator
from refine_core.models.loading import ModelSpec

_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class _Row:
    prompt: list[int]
    how: Decoding
    rng: random.Random
    result: asyncio.Future[Sampled]


class _AbandonedError(Exception):
    """Every client of a batch has left."""


class BatchSampler:
    """The model runs in a thread of its own, so the server answers meanwhile."""

    def __init__(self, generator: TokenGenerator, batch_size: int) -> None:
        self.generator, self.batch_size = generator, batch_size
        self._waiting: list[_Row] = []
        self._arrived, self._thread = asyncio.Event(), ThreadPoolExecutor(1)
        self._worker = asyncio.create_task(self._work())

    @property
    def is_alive(self) -> bool:
        return not self._worker.done()

    async def sample(self, prompt: list[int], how: Decoding, rng: random.Random) -> Sampled:
        self._waiting.append(row := _Row(prompt, how, rng, asyncio.Future()))
        self._arrived.set()
        try:
            return await row.result
        finally:
            self._waiting.remove(row)

    def close(self) -> None:
        self._worker.cancel()
        for row in self._waiting:
            row.result.cancel()
        self._thread.shutdown()

    async def _work(self) -> None:
        while await self._arrived.wait():
            if batch := [row for row in self._waiting if not row.result.done()][: self.batch_size]:
                await self._run(batch)
            else:
                self._arrived.clear()

    async def _run(self, batch: list[_Row]) -> None:
        """A batch that fails is tried again in halves, so only a row that fails alone does."""
        try:
            done = await asyncio.wrap_future(self._thread.submit(self._decode, batch))
        except _AbandonedError:
            return
        except Exception as error:
            # Its traceback would keep the memory that the batch may have run out of.
            failure = error.with_traceback(None)
        else:
            for row, sampled in zip(batch, done, strict=True):
                if not row.result.done():
                    row.result.set_result(sampled)
            return
        if half := len(batch) // 2:
            await self._run(batch[:half])
            await self._run(batch[half:])
        elif not batch[0].result.done():
            batch[0].result.set_exception(failure)

    def _decode(self, batch: list[_Row]) -> list[Sampled]:
        def require_a_client(_: float) -> None:
            if all(row.result.done() for row in batch):
                raise _AbandonedError

        # Copies, so that a second try draws the same numbers.
        prompts, rngs = [row.prompt for row in batch], [copy(row.rng) for row in batch]
        return decode(self.generator.model, prompts, batch[0].how, rngs, require_a_client)


@asynccontextmanager
async def open_sampler(spec: ModelSpec, arguments: Sequence[str]) -> AsyncIterator[BatchSampler]:
    """It takes two of vLLM's arguments, by the same names."""
    parser = ArgumentParser(prog="refine serve --abstain --", allow_abbrev=False)
    parser.add_argument("--max-num-seqs", type=int, default=_BATCH_SIZE)
    parser.add_argument("--trust-remote-code", action="store_true")
    given, others = parser.parse_known_args(arguments)
    if others:
        raise InputError(
            "With --abstain, the engine transformers takes only --max-num-seqs and "
            f"--trust-remote-code. Leave out {excerpt(others[0])}."
        )
    if (size := given.max_num_seqs) < 1:
        raise InputError(f"--max-num-seqs is the batch size, so it cannot be {size}.")
    spec = replace(spec, trust_remote_code=given.trust_remote_code)
    with closing(BatchSampler(LocalGenerator.load(spec, size), size)) as sampler:
        yield sampler
