"""Asynchronous rollouts: batches whose episodes go on while earlier ones are trained on."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import cycle
from threading import Thread
from typing import Any, TypeVar

from refine_core.data.records import Problem
from refine_core.distributed import Interrupted
from refine_core.models.loading import device
from refine_core.rollouts.collector import EVALUATION, Collected, RolloutCollector, Scored, Started
from refine_core.rollouts.play import EpisodeLoop
from refine_core.telemetry import meter

T = TypeVar("T")


@dataclass
class _Batch:
    problems: Sequence[Problem]
    draw: int
    state: Any
    pool: int
    started: Started | None = None
    is_begun: bool = False
    scored: Scored | None = None


class RolloutQueue:
    """Batches leave whole, in the order in which they came. So a slow episode is waited for and
    never dropped, and training cannot come to favour the quick ones.

    All ranks call each method together. With a rollout server the first one plays all episodes,
    since only it may be able to reach the server.
    """

    def __init__(self, collector: RolloutCollector, ahead: int) -> None:
        self._collector, self._rank_group = collector, collector.policy.rank_group
        generator, autocast = collector.engine.generator, collector.policy.spec.autocast
        self._sampler = generator.sampler(generator.decoding(collector.sampling), autocast)
        self._loop = EpisodeLoop(self._sampler, collector.player, collector.toolbox)
        self._batches = deque[_Batch]()
        # One more than are open, as the rewards may still look at the last batch's environments.
        self._pools = cycle(range(1, ahead + 3))
        self._failure: BaseException | None = None

    def add(self, problems: Sequence[Problem], draw: int, state: Any) -> None:
        """No token of it is drawn before the next `take`."""
        self._batches.append(_Batch(problems, draw, state, next(self._pools)))

    def take(self, version: int) -> Collected:
        """Go on with the weights of that version, until the oldest batch is whole."""
        collected = self._finish(self._batches, version, "sample", "reward")
        self._batches.popleft()
        return collected

    def evaluate(self, problems: Sequence[Problem], state: Any) -> Collected:
        """All of its tokens come from the present weights."""
        batch = _Batch(problems, EVALUATION, state, pool=0)
        return self._finish([batch], state.global_step, "evaluate", "evaluate")

    def meanwhile(self, update: Callable[[], T]) -> T:
        """The update gets another thread, since tools and rewards need the main one.

        What goes wrong beside it is raised by the next `take`, so that the step is not lost.
        """
        is_remote = self._sampler.is_remote
        if self._failure or not (is_remote or self._collector.toolbox.settings.has_tools):
            return update()
        done = Future[T]()

        def run() -> None:
            try:
                device()  # Each thread has a current GPU of its own.
                done.set_result(update())
            except BaseException as error:
                done.set_exception(error)

        Thread(target=run, daemon=True).start()
        try:
            with meter.holding_phase():
                while not done.done() and (self._prepare() or self._loop.advance(is_remote)):
                    pass
        except (Exception, Interrupted) as error:
            self._failure = error
        return done.result()

    def close(self) -> None:
        self._sampler.close()

    def _finish(self, batches: Sequence[_Batch], version: int, *phases: str) -> Collected:
        """Begin all of them, and wait for the first."""
        collector, together, first = self._collector, self._rank_group.together, batches[0]

        def play() -> None:
            if self._failure:
                raise self._failure
            for batch in (each for each in batches if not each.is_begun):
                self._loop.begin(*self._started(batch))
                batch.is_begun = True
            while not self._has_ended(first):
                self._rank_group.raise_if_stopping()
                self._loop.advance()

        weights = collector.engine.synced(version)
        with meter.phase(phases[0]), weights, self._sampler.running(version):
            together(play)
        with meter.phase(phases[1]):
            everyones = together(lambda: self._scored(first))
        return collector.pooled(everyones, self._started(first).episodes)

    def _prepare(self) -> bool:
        """Reset one batch's environments, or score one that has ended. Return whether it did."""
        for batch in self._batches:
            if not batch.started:
                return bool(self._started(batch))
            if not batch.scored and self._has_ended(batch):
                return bool(self._scored(batch))
        return False

    def _has_ended(self, batch: _Batch) -> bool:
        return batch.is_begun and self._loop.has_ended(self._started(batch).episodes)

    def _started(self, batch: _Batch) -> Started:
        if not batch.started:
            count = len(batch.problems)
            alone = range(count if self._rank_group.ranks.leads else 0)
            places = alone if self._sampler.is_remote else self._collector.share(count)
            batch.started = self._collector.start(batch.problems, places, batch.draw, batch.pool)
        return batch.started

    def _scored(self, batch: _Batch) -> Scored:
        if not batch.scored:
            batch.scored = self._collector.score(self._started(batch).episodes, batch.state)
        return batch.scored
