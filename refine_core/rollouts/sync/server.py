"""Rollouts on a vLLM server. Only the first rank talks to it, as it may listen on one machine."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from refine_core.distributed import Interrupted
from refine_core.generation.chat import Chat
from refine_core.generation.decoding import Sampled
from refine_core.generation.local import Advance
from refine_core.generation.vllm import Request
from refine_core.rollouts.sync.client import Layout, RolloutServer
from refine_core.rollouts.sync.weights import (
    PolicyGenerator,
    PolicyWeights,
    named_weights,
    stream_weights,
)


class ServerGenerator(PolicyGenerator):
    def __init__(self, policy: PolicyWeights, chat: Chat, url: str, scratch: Path) -> None:
        super().__init__(policy, chat)
        self._server = RolloutServer(url, scratch, policy.model.config)
        self._version: int | None = None
        self._layouts: dict[torch.dtype, Layout] = {}

    @contextmanager
    def synced(self, version: int) -> Iterator[None]:
        found = self._policy.rank_group.from_lead(self._server.check)
        is_ours, dtype, over_nccl, self.max_length = found
        if not is_ours or version != self._version:
            self._send_weights(dtype, over_nccl)
            self._version = version
        yield

    def _send_weights(self, dtype: torch.dtype, over_nccl: bool) -> None:
        if over_nccl and dtype not in self._layouts:
            self._layouts[dtype] = [
                (name, str(weight.dtype).removeprefix("torch."), list(weight.shape))
                for name, weight in named_weights(stream_weights(self._policy, dtype))
            ]
        blocks, rank_group = stream_weights(self._policy, dtype), self._policy.rank_group

        def send() -> None:
            try:
                self._server.load(blocks, self._layouts[dtype] if over_nccl else None)
            finally:
                deque(blocks, maxlen=0)  # The other ranks wait in the gathers that are left.

        if not rank_group.ranks.leads:
            deque(blocks, maxlen=0)
        rank_group.from_lead(send)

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

        if (samples := rank_group.from_lead(ask)) is None:
            raise Interrupted
        advance(len(requests))
        start = sum(map(len, everyones[: rank_group.ranks.rank]))
        return samples[start : start + len(requests)]
