"""Ending a run that stands still: one in which no process on any node gets any work done."""

import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from refine_core.config.environment import STALL, seconds
from refine_core.errors import TransientError
from refine_core.runs.launch import child, stacks
from refine_core.signals import handling
from refine_core.telemetry import life
from refine_core.telemetry.messages import print_message
from refine_core.telemetry.progress import duration

_ENDING_SECONDS = 60
"""What a run that stands still gets to end in good order."""


class _Stall(BaseException):
    """It can arrive in any code, where `except Exception` would take it for that code's fault."""


class Watchdog:
    """It counts ticks and reads no clock, so the time for which it was suspended does not count."""

    def __init__(self, name: str) -> None:
        self.stage: str | None = None
        self.signs = 0
        """Rises with each tick in which there was a sign of life."""
        self._name, self._limit, self._tick = name, seconds(STALL), life.tick_seconds()
        self._monitor, self._thread = life.Monitor(), threading.current_thread()
        self._still, self._is_launching, self._is_due = 0.0, False, False
        self._decides = True
        self._places: list[stacks.Place] = []

    @property
    def has_expired(self) -> bool:
        return self._still >= self._limit

    @property
    def _is_relaying(self) -> bool:
        """Then the runner's own doings, such as to keep its lease, are no work."""
        return self._is_launching or bool(child.CHILDREN)

    def hear(self) -> None:
        """Take a sign of life, unless it comes too late."""
        if not self.has_expired:
            self._still, self.signs = 0.0, self.signs + 1

    @contextmanager
    def launching(self, decides: bool) -> Iterator[None]:
        """Within it, the node that `decides` heeds `has_expired` itself, and others only count."""
        self._is_launching, self._decides = True, decides
        try:
            yield
        finally:
            self._still, self._places, self._is_launching = 0.0, [], False
            self._decides = True

    def note(self, places: Iterable[stacks.Place]) -> None:
        self._places += places

    def error(self) -> TransientError:
        during = f"in the stage {self.stage}" if self.stage else "before its first stage"
        place = max(self._places, key=lambda place: place.blame, default=None)
        return TransientError(
            f"The run stood still for {duration(self._limit)} {during}"
            f"{f': {place.text}' if place else ''}.\nThe stacks are in each node's log. If it was "
            f"only slow, raise {STALL}, or the chart's stallSeconds."
        )

    def run(self, ended: threading.Event, has_timers: bool) -> None:
        heard = child.signs_heard()
        while not ended.wait(self._tick):
            if has_timers:
                _put_off_sigprof()
            before, heard = heard, child.signs_heard()
            if (self._monitor.has_advanced() and not self._is_relaying) or heard != before:
                self.hear()
            self._still += self._tick * self._decides
            if self._still >= self._limit + _ENDING_SECONDS:
                self._exit()
            if self.has_expired and not self._is_launching and not self._places:
                self.note(stacks.log_children() or [stacks.log_own(self._name)])
                if self._thread is threading.main_thread():
                    self._is_due = True
                    signal.pthread_kill(self._thread.ident or 0, signal.SIGVTALRM)

    def raise_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            raise _Stall

    def _exit(self) -> None:
        """The runner is in code that heeds no signal, or a process or a node will not end."""
        try:
            self.note([] if self._places else [stacks.log_own(self._name)])
            for each in child.CHILDREN:
                each.process.kill()
            print_message(logging.ERROR, str(self.error()))
        finally:
            os._exit(TransientError.exit_code)


@contextmanager
def watching(name: str = "the runner") -> Iterator[Watchdog]:
    """Raise `TransientError` in a block that stands still."""
    watchdog, ended = Watchdog(name), threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    # A profiler may have them.
    has_timers = is_main and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL
    thread = threading.Thread(target=watchdog.run, args=(ended, has_timers), daemon=True)
    try:
        with handling(signal.SIGVTALRM, watchdog.raise_if_due), ExitStack() as stack:
            if has_timers:
                stack.enter_context(_cpu_timers())
            thread.start()
            stack.callback(thread.join)
            stack.callback(ended.set)
            yield watchdog
    except _Stall:
        raise watchdog.error() from None


@contextmanager
def _cpu_timers() -> Iterator[None]:
    """For compiled code that keeps the interpreter's lock, and so the watchdog's thread out.

    Most of it heeds signals, as `re` does, and a handler lets that thread in. The rest is killed by
    SIGPROF, which the thread puts off in each tick.
    """
    faulthandler.register(signal.SIGPROF, 2, chain=True)
    _put_off_sigprof()
    signal.setitimer(signal.ITIMER_VIRTUAL, life.tick_seconds(), life.tick_seconds())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.unregister(signal.SIGPROF)


def _put_off_sigprof() -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds(STALL) + _ENDING_SECONDS)
