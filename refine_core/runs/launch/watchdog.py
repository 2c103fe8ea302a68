"""Ending a run that stands still: one in which no process on any node gets any work done."""

import ctypes
import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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
        self._monitor, self._thread = life.Monitor(), threading.get_ident()
        self._is_main = threading.current_thread() is threading.main_thread()
        self._signal = signal.SIGRTMIN + 6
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

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(target=self._run, args=(ended,), daemon=True)
        with handling(self._signal, self._raise_if_due), self._monitor.asking():
            thread.start()
            try:
                yield
            finally:
                ended.set()
                thread.join()

    def _run(self, ended: threading.Event) -> None:
        heard = child.signs_heard()
        while not ended.wait(self._tick):
            before, heard = heard, child.signs_heard()
            if (self._monitor.has_advanced() and not self._is_relaying) or heard != before:
                self.hear()
            self._still += self._tick * self._decides
            if self._still >= self._limit + _ENDING_SECONDS:
                self._give_up()
                return
            if self.has_expired and not self._is_launching and not self._places:
                self.note(stacks.log_children() or [stacks.log_own(self._name)])
                self._interrupt()

    def _interrupt(self) -> None:
        if self._is_main:
            self._is_due = True
            signal.pthread_kill(self._thread, self._signal)
        else:  # This ends no wait, and so arrives only once the thread runs Python again.
            thread, error = ctypes.c_ulong(self._thread), ctypes.py_object(_Stall)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)

    def _raise_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            raise _Stall

    def _give_up(self) -> None:
        """The runner is in code that heeds no signal, or a process or a node will not end."""
        try:
            self.note([] if self._places else [stacks.log_own(self._name)])
            for each in child.CHILDREN:
                each.process.kill()
            print_message(logging.ERROR, str(self.error()))
        finally:
            if self._is_main:  # A program that runs a job in a thread has other work too.
                os._exit(TransientError.exit_code)


@contextmanager
def watching(name: str = "the runner") -> Iterator[Watchdog]:
    """Raise `TransientError` in a block that stands still."""
    watchdog = Watchdog(name)
    try:
        with watchdog.running():
            yield watchdog
    except _Stall:
        raise watchdog.error() from None
