"""Progress: a bar on a terminal, and a line now and then in a log."""

import logging
import os
import sys
import time
from typing import TYPE_CHECKING, Self

from refine_core.telemetry import life, meter

if TYPE_CHECKING:
    import rich.progress

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 15
_REDRAW_EVERY_SECONDS = 0.2


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


class Progress:
    """Shows work done and time left. Without a title, only the metrics learn of it.

    What `is_setup` is done again by each start, and so is not the run's progress.
    """

    def __init__(
        self, title: str | None, total: int, done: int = 0, is_setup: bool = False
    ) -> None:
        self._mark = life.mark if is_setup else meter.made_progress
        self._title, self._total, self._note = title, total, ""
        self._done = self._done_at_start = float(done)
        self._started = self._shown = time.monotonic()
        can_draw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._is_live = can_draw and logger.isEnabledFor(logging.INFO)
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._title and error is None:
            took = duration(time.monotonic() - self._started)
            logger.info(f"{self._title}: {round(self._done)}/{self._total} in {took}{self._note}")

    def advance(self, amount: float = 1, note: str = "") -> None:
        self._done += amount
        self._mark()
        if not self._title:
            return
        meter.record("progress_ratio", min(1.0, self._done / max(1, self._total)))
        self._note, now = f", {note}" if note else self._note, time.monotonic()
        pause = _REDRAW_EVERY_SECONDS if self._is_live else _LOG_EVERY_SECONDS
        if now - self._shown < pause or self._done <= self._done_at_start:
            return
        self._shown = now
        pace = (now - self._started) / (self._done - self._done_at_start)
        left = duration(max(0.0, self._total - self._done) * pace)
        line = f"{self._title}: {int(self._done)}/{self._total}, {left} left{self._note}"
        if self._is_live:
            bar = self._bar = self._bar or _new_bar(self._total)
            bar.update(bar.task_ids[0], description=line, completed=self._done, refresh=True)
        else:
            logger.info(line)


def _new_bar(total: int) -> "rich.progress.Progress":
    """It keeps to one line, so that an inner task's bar or another process can write over it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total)
    bar.start()
    bar.console.show_cursor()  # A worker that is killed would leave it hidden.
    return bar
