"""Asynchronous rollouts: batches whose episodes go on while earlier ones are trained on."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import cycle
from threading import Thread
from typing import Any, Literal, TypeVar

from refine_core.data.records import Problem
from refine_core.models.fast.threads import release_thread_pool
from refine_core.models.loading import device
from refine_core.rollouts.collector import EVALUATION, Collected, RolloutCollector, Scored, Started
from refine_core.rollouts.play import EpisodeLoop
from refine_core.telemetry import life, meter

T = TypeVar("T")


@dataclass
class _Batch:
    problems: Sequence[Problem]
    draw: int
    state: Any
    pool: int
    stage: Literal["new", "resetting", "ready", "playing", "rewarding", "ended", "scored"] = "new"
    may_play: bool = False
    started: Started = field(init=False)
    scored: Scored = field(init=False)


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
        self._failure: Exception | None = None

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
                with life.followed():
                    result = update()
                done.set_result(result)
            except BaseException as error:
                done.set_exception(error)

        release_thread_pool()
        Thread(target=run, daemon=True).start()
        # A stop waits for the update in any case, and would leave an episode half answered.
        may_stop, self._rank_group.may_stop = self._rank_group.may_stop, False
        try:
            with meter.holding_phase():
                while not done.done() and (
                    self._tend(self._batches) or self._score_next() or self._loop.advance(is_remote)
                ):
                    pass
        except Exception as error:
            self._failure = error
        finally:
            self._rank_group.may_stop = may_stop
        return done.result()

    def close(self) -> None:
        self._sampler.close()

    def _finish(self, batches: Sequence[_Batch], version: int, *phases: str) -> Collected:
        """Let all of them play, and wait for the first."""
        collector, together, first = self._collector, self._rank_group.together, batches[0]
        for batch in batches:
            batch.may_play = True

        def play() -> None:
            if self._failure:
                raise self._failure
            while (has_moved := self._tend(batches)) or first.stage not in ("ended", "scored"):
                self._rank_group.raise_if_stopping()
                if not has_moved:
                    self._loop.advance()

        weights = collector.engine.synced(version)
        with meter.phase(phases[0]), weights, self._sampler.running(version):
            together(play)
        with meter.phase(phases[1]):
            everyones = together(lambda: self._scored(first))
        return collector.pooled(everyones, first.started.episodes)

    def _tend(self, batches: Iterable[_Batch]) -> bool:
        """Move on each batch that can, without waiting. Return whether one did."""
        return sum(map(self._move_on, batches)) > 0

    def _move_on(self, batch: _Batch) -> bool:
        def ready(started: Started) -> None:
            batch.started, batch.stage = started, "ready"

        def ended(_: object) -> None:
            batch.stage = "ended"

        if batch.stage == "new":
            batch.stage = "resetting"
            with meter.waiting_for_tools():
                places = self._places(len(batch.problems))
                self._collector.start(batch.problems, places, batch.draw, batch.pool, ready)
        elif batch.stage == "ready" and batch.may_play:
            batch.stage = "playing"
            # The oldest goes first, so no batch gets staler than it takes to keep the sampler busy.
            self._loop.begin(*batch.started, priority=batch.draw)
        elif batch.stage == "playing" and self._loop.has_ended(batch.started.episodes):
            batch.stage = "rewarding"
            with meter.waiting_for_tools():
                self._collector.toolbox.ask_rewards(batch.started.episodes, ended)
        else:
            return False
        return True

    def _places(self, count: int) -> range:
        if self._sampler.is_remote:
            return range(count if self._rank_group.ranks.leads else 0)
        return self._collector.share(count)

    def _score_next(self) -> bool:
        """Return whether a batch was waiting for that."""
        batch = next((each for each in self._batches if each.stage == "ended"), None)
        return bool(batch and self._scored(batch))

    def _scored(self, batch: _Batch) -> Scored:
        if batch.stage != "scored":
            batch.scored = self._collector.score(batch.started.episodes, batch.state)
            batch.stage = "scored"
        return batch.scored
