"""Calling users' tools within a time limit.

Plain functions run one after another on the main thread, as in TRL, so they need not be
thread-safe. A signal ends one that takes too long: a thread could neither be stopped, nor be waited
for while it computes `9**9**9`. Async functions run side by side, on the loop of async rewards.
"""

import asyncio
import gc
import inspect
import logging
import math
import os
import random
import signal
import sqlite3
import threading
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from refine_core.errors import RefineError
from refine_core.signals import handling
from refine_core.telemetry import life, meter
from refine_core.user_code.functions import event_loop

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_STUCK_SECONDS = 60.0
"""After the limit, how long compiled code may go on ignoring the signal."""


class Call(NamedTuple):
    name: str
    function: Callable[[], Any]
    is_limited: bool = True
    """False for a tool of ours, which keeps to a limit of its own."""


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None
    seconds: float


class ToolTimeout(BaseException):
    """It can arrive in any code, where `except Exception` would swallow it."""


T = TypeVar("T")
Then = Callable[[T], None]
"""Gets a result once it is there."""


def gather(starts: Sequence[Callable[[Then[T]], None]], then: Then[list[T]]) -> None:
    """Start each, and hand on their results in that order once all are there."""
    results: dict[int, T] = {}

    def note(place: int, result: T) -> None:
        results[place] = result
        if len(results) == len(starts):
            then([results[place] for place in range(len(starts))])

    for place, start in enumerate(starts):
        start(partial(note, place))
    if not starts:
        then([])


class Caller:
    """Each call has `limit` seconds of its own. Waiting for the others does not count.

    Async calls go on within `poll`, and only that time counts. So the caller is free to sample
    between two polls.
    """

    def __init__(self, limit: float, check_stop: Callable[[], None] = lambda: None) -> None:
        self._alarm, self._check_stop = _Alarm(limit), check_stop
        self._running: dict[asyncio.Task[Outcome], Then[Outcome]] = {}
        self._ended: deque[tuple[Then[Outcome], Outcome]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._ended)

    def start(self, call: Call, then: Then[Outcome]) -> None:
        """A plain function runs now. Either way, it is a `poll` that hands on the outcome."""
        self._check_stop()
        outcome = _call(call, self._alarm)
        if inspect.isawaitable(outcome.value):
            waiting = _await(call, outcome.value, self._alarm)
            self._running[event_loop().get_loop().create_task(waiting)] = then
        else:
            self._ended.append((then, outcome))

    def poll(self, seconds: float = _TICK_SECONDS) -> None:
        """Wait at most that long for a call to end, and hand on all outcomes."""
        self._check_stop()
        if self._running:
            with self._alarm.set():
                waiting = _await_any(self._running, 0 if self._ended else seconds)
                event_loop().get_loop().run_until_complete(waiting)
        for task in [task for task in self._running if task.done()]:
            self._ended.append((self._running.pop(task), task.result()))
        while self._ended:
            then, outcome = self._ended.popleft()
            then(outcome)

    def start_all(self, calls: Sequence[Call], then: Then[list[Outcome]]) -> None:
        gather([partial(self.start, call) for call in calls], then)

    def wait_for(self, start: Callable[[Then[T]], None]) -> T:
        found: list[T] = []
        start(found.append)
        while not found:
            self.poll()
        return found[0]

    def close(self) -> None:
        """Give up the calls that are still running."""
        tasks, self._running = [*self._running], {}
        self._ended.clear()
        if tasks:
            with self._alarm.set():
                event_loop().run(_cancel(tasks))


def seed_random(seed: str) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))


def seeded(seed: str, function: Callable[[], Any]) -> Any:
    """What a tool draws from `random` or `numpy.random` is the same on any rank and in any run."""
    seed_random(seed)
    value = function()
    if not inspect.isawaitable(value):
        return value
    state = _random_state()

    def drawing_alone(step: Callable[[], Any]) -> Any:
        """Async tools take turns, so each gets its own random state back whenever it goes on."""
        nonlocal state
        random.setstate(state[0])
        np.random.set_state(state[1])
        awaited, state = step(), _random_state()
        return awaited

    return _stepwise(value, drawing_alone)


@types.coroutine
def _stepwise(
    begun: Awaitable[Any], run: Callable[[Callable[[], Any]], Any]
) -> Generator[Any, Any, Any]:
    """Await it, and let `run` call each step from one of its waits to the next."""

    async def awaiting() -> Any:
        return await begun

    steps = awaiting()
    step = resume = partial(steps.send, None)
    while True:
        try:
            awaited = run(step)
        except StopIteration as done:
            return done.value
        try:
            yield awaited
            step = resume
        except BaseException as error:
            step = partial(steps.throw, error)


def _random_state() -> Any:
    return random.getstate(), np.random.get_state()


class _Alarm:
    """Raises `ToolTimeout` in a tool that has blocked the main thread since the last `restart`."""

    current: ClassVar["_Alarm | None"] = None
    """The one that is set."""

    def __init__(self, limit: float) -> None:
        self.limit, self._in_tool = limit, False
        self.name, self.deadline = "", math.inf
        self._seconds = self._since = 0.0

    @property
    def is_set(self) -> bool:
        return _Alarm.current is self

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        """A plain call, or one step of an async one, which an async reward's wait may run too."""
        self.name = name
        with nullcontext() if self.is_set else self.set():
            self.restart()
            try:
                self._in_tool = True
                return function()
            finally:
                self._in_tool = False
                self.restart()

    def clock(self) -> float:
        """It stands still while the alarm is not set."""
        return self._seconds + (time.monotonic() - self._since if self.is_set else 0)

    def restart(self) -> None:
        # A cancelled call may go on when no handler is set, and then the signal would be fatal.
        if self.is_set:
            self.deadline = time.monotonic() + self.limit
            signal.setitimer(signal.ITIMER_REAL, self.limit, _TICK_SECONDS)

    def error(self) -> ToolTimeout:
        return ToolTimeout(f"it did not finish within {self.limit:g} seconds")

    @contextmanager
    def set(self) -> Iterator[None]:
        assert threading.current_thread() is threading.main_thread()
        _start_watch(os.getpid())
        outer, self._since, self.deadline = _Alarm.current, time.monotonic(), math.inf
        with handling(signal.SIGALRM, self._ring):
            try:
                _Alarm.current = self
                self.restart()
                yield
            finally:
                self._seconds, _Alarm.current = self.clock(), outer
                signal.setitimer(signal.ITIMER_REAL, 0)

    def _ring(self) -> None:
        if self._in_tool or _in_task_started_by_tool():
            raise self.error()


@cache
def _start_watch(process: int) -> None:
    """Once in each process, since a fork inherits no thread."""
    threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    """For compiled code that heeds no signal. A model's endless SQL query is the usual case."""
    late_ticks, never = 0, threading.Event()
    while not never.wait(1):
        alarm = _Alarm.current
        late_ticks = late_ticks + 1 if alarm and time.monotonic() > alarm.deadline else 0
        if late_ticks == 2:
            _interrupt_queries()
        if alarm and late_ticks > _STUCK_SECONDS:
            logger.error(
                f"The tool {alarm.name} is past tool_timeout, and cannot be interrupted. Give "
                "the compiled code that it calls a time limit, or call that in a subprocess. "
                "Then run again to resume."
            )
            os._exit(RefineError.exit_code)


def _in_task_started_by_tool() -> bool:
    """This module's own tasks are spared: a stall there is no tool's fault, and ends no run."""
    task = asyncio.current_task(event_loop().get_loop())
    code = getattr(task and task.get_coro(), "cr_code", None)
    own = (_await_any, _cancel, _await, _guarded)
    return task is not None and code not in [each.__code__ for each in own]


def _interrupt_queries() -> None:
    gc.unfreeze()  # A worker hides what it has imported from the collector.
    for each in gc.get_objects():
        if issubclass(type(each), sqlite3.Connection):
            with suppress(sqlite3.Error):
                each.interrupt()


def _call(call: Call, alarm: _Alarm) -> Outcome:
    started, value, error = time.perf_counter(), None, None
    try:
        with life.own_limit(alarm.limit):
            value = alarm.run(call.name, call.function)
    except (Exception, SystemExit, ToolTimeout) as raised:
        error = alarm.error() if time.perf_counter() - started > alarm.limit else raised
    meter.made_progress()
    return Outcome(value, error, time.perf_counter() - started)


async def _await_any(tasks: Collection[asyncio.Task[Outcome]], seconds: float) -> None:
    await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


async def _cancel(tasks: Collection[asyncio.Task[Outcome]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=_TICK_SECONDS)


async def _await(call: Call, begun: Awaitable[Any], alarm: _Alarm) -> Outcome:
    started, waited = time.perf_counter(), 0.0
    task = asyncio.create_task(_guarded(_stepwise(begun, partial(alarm.run, call.name))))
    tick = min(_TICK_SECONDS, alarm.limit / 4)
    # Time is counted in ticks, so that what another tool takes by blocking the loop is left out.
    try:
        while not task.done() and (waited < alarm.limit or not call.is_limited):
            before = alarm.clock()
            await asyncio.wait([task], timeout=tick)
            alarm.restart()
            if call.is_limited:
                life.mark()
            waited += min(tick, alarm.clock() - before)
        value, error = task.result() if task.done() else (None, alarm.error())
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=tick)
    meter.made_progress()
    return Outcome(value, error, time.perf_counter() - started)


async def _guarded(begun: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await begun, None
    except (Exception, SystemExit, ToolTimeout, asyncio.CancelledError) as raised:
        return None, raised
