"""Messages and progress, on standard error."""

import sys
import time
from types import TracebackType
from typing import Self

from refine_core.telemetry import meter

_LOG_EVERY_SECONDS = 15
_REDRAW_EVERY_SECONDS = 0.2
_muted = False


def mute() -> None:
    """For every rank but the first, which would only repeat it."""
    global _muted
    _muted = True


def say(message: str) -> None:
    if _muted:
        return
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase + message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


class Progress:
    """Shows work done and time left: one live line on a terminal, a line now and then in a log."""

    def __init__(self, title: str | None, total: int, done: int = 0) -> None:
        self._title, self._total = None if _muted else title, total
        self._done = self._done_at_start = float(done)
        self._note = ""
        self._started = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._title and kind is None:
            took = duration(time.monotonic() - self._started)
            say(f"{self._title}: {round(self._done)}/{self._total} in {took}{self._note}")

    def advance(self, amount: float = 1, note: str = "") -> None:
        self._done += amount
        meter.made_progress()
        if self._title:
            meter.record("progress_ratio", min(1.0, self._done / max(1, self._total)))
        self._note = f", {note}" if note else self._note
        now, live = time.monotonic(), sys.stderr.isatty()
        pause = _REDRAW_EVERY_SECONDS if live else _LOG_EVERY_SECONDS
        if not self._title or now - self._shown < pause or self._done <= self._done_at_start:
            return
        self._shown = now
        pace = (now - self._started) / (self._done - self._done_at_start)
        left = duration(max(0.0, self._total - self._done) * pace)
        line = f"{self._title}: {int(self._done)}/{self._total}, {left} left{self._note}"
        print(f"\r\x1b[K{line}" if live else f"{line}\n", end="", file=sys.stderr, flush=True)
