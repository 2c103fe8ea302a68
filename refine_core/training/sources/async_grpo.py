"""GRPO's batches, sampled up to `max_staleness` steps before they are trained on."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from refine_core.data.records import Problem
from refine_core.rollouts.collector import Collected
from refine_core.rollouts.queue import RolloutQueue
from refine_core.training.algorithms.grpo import GrpoRow
from refine_core.training.sources.base import Batch, T
from refine_core.training.sources.grpo import GrpoSource


class AsyncGrpoSource(GrpoSource):
    """A step has the random numbers that it would have in a synchronous run.

    No trajectory is saved: a resume samples the open batches again, with the checkpoint's weights.
    """

    _queued = 0
    """The number of the next batch to queue."""

    @cached_property
    def _queue(self) -> RolloutQueue:
        return RolloutQueue(self.collector, self._how.batches_ahead)

    def next_batch(self, step: int) -> Batch[GrpoRow]:
        batch = super().next_batch(step)
        # Its environments are reset during the update, and it is begun with the new weights.
        self._queue_until(step // self.stride + 1)
        return batch

    def sample(self, problems: Sequence[Problem], step: int) -> Collected:
        self._queued = max(self._queued, step // self.stride)
        self._queue_until(step // self.stride)
        return self._queue.take(step)

    def sample_held_out(self, step: int) -> Collected:
        return self._queue.evaluate(self.held, self.state(step))

    def meanwhile(self, update: Callable[[], T]) -> T:
        return self._queue.meanwhile(update)

    def close(self) -> None:
        self._queue.close()
        super().close()

    def _queue_until(self, batch: int) -> None:
        """Queue that batch, and those that may be sampled beside it."""
        end = min(batch + 1 + self._how.batches_ahead, math.ceil(self.steps / self.stride))
        for number in range(self._queued, end):
            step, self._queued = number * self.stride, number + 1
            self._queue.add(self.prompts.of_batch(number), step + 1, self.state(step))
