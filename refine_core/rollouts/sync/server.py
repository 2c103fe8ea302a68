"""Rollouts on a vLLM server. Only the first rank talks to it, as it may listen on one machine."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch

from refine_core.config.training import Online
from refine_core.distributed import Interrupted
from refine_core.generation.chat import Chat
from refine_core.generation.decoding import Autocast, Decoding, Row, Sampled, Sampler
from refine_core.generation.endpoint import Draw
from refine_core.generation.local import Advance
from refine_core.generation.vllm import Request
from refine_core.rollouts.sync.client import Layout, RolloutServer
from refine_core.rollouts.sync.weights import (
    PolicyGenerator,
    PolicyWeights,
    named_weights,
    stream_weights,
)
from refine_core.telemetry import meter

_POLL_SECONDS = 0.01


class ServerGenerator(PolicyGenerator):
    def __init__(self, policy: PolicyWeights, chat: Chat, settings: Online, scratch: Path) -> None:
        super().__init__(policy, chat)
        url, self._open_rows = settings.vllm_server_base_url, settings.open_episodes
        self._server = RolloutServer(url, scratch, policy.model.config)
        self._version: int | None = None
        self._layouts: dict[torch.dtype, Layout] = {}

    @contextmanager
    def synced(self, version: int) -> Iterator[None]:
        found = self._policy.rank_group.from_lead(self._server.check)
        is_ours, dtype, over_nccl, self.max_length = found
        if not is_ours or version != self._version:
            self._send_weights(dtype, over_nccl, version)
            self._version = version
        yield

    def _send_weights(self, dtype: torch.dtype, over_nccl: bool, version: int) -> None:
        if over_nccl and dtype not in self._layouts:
            self._layouts[dtype] = [
                (name, str(weight.dtype).removeprefix("torch."), list(weight.shape))
                for name, weight in named_weights(stream_weights(self._policy, dtype))
            ]
        blocks, rank_group = stream_weights(self._policy, dtype), self._policy.rank_group

        def send() -> None:
            try:
                self._server.load(blocks, self._layouts[dtype] if over_nccl else None, version)
            finally:
                deque(blocks, maxlen=0)  # The other ranks wait in the gathers that are left.

        if not rank_group.ranks.leads:
            deque(blocks, maxlen=0)
        rank_group.from_lead(send)

    def sampler(self, how: Decoding, autocast: Autocast) -> Sampler:
        return _ServerSampler(self._server, self._open_rows, partial(self.request_for, how=how))

    def sample(self, prompts: Sequence[list[int]], *rest: Any, **named: Any) -> list[Sampled]:
        if not prompts:  # There is no batch to run, but the other ranks wait for this one.
            return self._run([], lambda _: None)
        return super().sample(prompts, *rest, **named)

    def _run(self, requests: Sequence[Request], advance: Advance) -> list[Sampled]:
        rank_group = self._policy.rank_group
        everyones = rank_group.gather(requests)

        def ask() -> list[Sampled] | None:
            samples = []
            for sample in self._server.sample([*chain(*everyones)]):
                samples.append(sample)
                try:
                    rank_group.raise_if_stopping()
                except Interrupted:
                    return None
            return samples

        with meter.idle():
            if (samples := rank_group.from_lead(ask)) is None:
                raise Interrupted
        advance(len(requests))
        start = sum(map(len, everyones[: rank_group.ranks.rank]))
        return samples[start : start + len(requests)]


class _ServerSampler:
    """Each row is a request in a thread, and stays open while the server takes new weights."""

    is_remote = True

    def __init__(self, server: RolloutServer, rows: int, request: Callable[[Row], Request]) -> None:
        self._server, self._rows, self._request = server, rows, request
        self._ended = SimpleQueue[Row | BaseException]()
        self._stack = ExitStack()

    @cached_property
    def _connection(self) -> tuple[ThreadPool, Draw]:
        """The server's model has a name only once it has had our weights."""
        return self._stack.enter_context(self._server.sampling(self._rows))

    def submit(self, row: Row) -> None:
        (threads, draw), request, put = self._connection, self._request(row), self._ended.put

        def ask() -> Row:
            row.result, label = draw(request, self._server.versions)
            row.version = self._server.versions[label]
            return row

        threads.apply_async(ask, callback=put, error_callback=put)

    def running(self, version: int) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self) -> list[Row]:
        try:
            with meter.idle():
                found = [self._ended.get(timeout=_POLL_SECONDS)]
        except Empty:
            return []
        found += [self._ended.get() for _ in range(self._ended.qsize())]
        if failure := next((x for x in found if isinstance(x, BaseException)), None):
            raise failure
        return [row for row in found if isinstance(row, Row)]

    def close(self) -> None:
        self._stack.close()
