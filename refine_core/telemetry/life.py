"""Signs of life: whether this process gets any work done. The runner's watchdog asks for them.

A sign is a `mark`, a wait that is within its `own_limit`, or effort: bytes that are read or
written, or time on a core. Effort proves nothing in the user's code, which may loop for ever.
"""

import _thread
import math
import os
import resource
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from refine_core.config.environment import STALL, seconds

PACKAGE = f"{Path(__file__).parents[1]}/"
CALLER_OF_USER_CODE = f"{PACKAGE}user_code/functions.py"
COLLECTIVES = f"{PACKAGE}distributed.py"

# In one tick. Both are well above what polling, heartbeats and metrics take.
_LEAST_BYTES = 2**17
_LEAST_SHARE_OF_A_CORE = 0.05
_COMPLETIONS_IN_A_LIMIT = 100
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    "/site-packages/",
    "/dist-packages/",
    "/transformers_modules/",
    "<",
)

_marks = 0
_waits: list[tuple[float, float]] = []
"""The start and the deadline of each."""
_polls: list[None] = []
_followed: list[tuple[int, int]] = []
"""The thread that works in place of the monitor's own, if any, with its clock."""


def mark() -> None:
    """Say that a piece of work is done. Unlike `meter.made_progress`, it sets no metric."""
    global _marks
    _marks += 1


@contextmanager
def own_limit(limit: float = math.inf) -> Iterator[None]:
    """For a wait that ends by itself, after `limit` seconds if that is known."""
    start = time.monotonic()
    _waits.append(wait := (start, start + limit))
    try:
        yield
    finally:
        _waits.remove(wait)
        mark()


def allowance(completions: int) -> AbstractContextManager[None]:
    """For a call of the user's that gets a whole audit at once, since it may compare the rows."""
    return own_limit(seconds(STALL) * completions / _COMPLETIONS_IN_A_LIMIT)


@contextmanager
def polling() -> Iterator[None]:
    """For a loop that asks so often whether others are done that it would pass for effort."""
    _polls.append(None)
    try:
        yield
    finally:
        _polls.pop()


@contextmanager
def followed() -> Iterator[None]:
    """For a thread that does the process's work for a while."""
    _followed.append((thread := threading.get_ident(), time.pthread_getcpuclockid(thread)))
    try:
        yield
    finally:
        _followed.pop()
        mark()


def tick_seconds() -> float:
    return min(5.0, max(0.1, seconds(STALL) / 40))


def is_users(file: str) -> bool:
    return not file.startswith(PACKAGE) and not any(part in file for part in _LIBRARIES)


class Monitor:
    """Follows the thread that makes it. Another thread calls `has_advanced` once in each tick."""

    def __init__(self) -> None:
        self._thread, self._tick = threading.get_ident(), tick_seconds()
        self._clock, self._since = time.pthread_getcpuclockid(self._thread), time.monotonic()
        self._marks, self._effort = _marks, self._effort_so_far()
        self._has_answered, self._can_ask, self._signal = True, False, signal.SIGRTMIN + 5

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Within it, a main thread that computes must also show that it is not stuck in a call."""
        self._can_ask = threading.current_thread() is threading.main_thread()
        before = signal.signal(self._signal, self._answer) if self._can_ask else None
        try:
            yield
        finally:
            if self._can_ask:
                signal.signal(self._signal, before)

    def has_advanced(self) -> bool:
        marks, self._marks = self._marks, _marks
        before, self._effort = self._effort, self._effort_so_far()
        if marks != self._marks or self._is_waiting():
            return True
        has_moved_bytes = self._effort[0] - before[0] >= _LEAST_BYTES
        has_computed = self._effort[1] - before[1] >= _LEAST_SHARE_OF_A_CORE * self._tick
        if _polls or not (has_moved_bytes or has_computed):
            return False
        thread, frames = self._worker()[0], sys._current_frames()
        stack = traceback.walk_stack(frames.get(thread) or frames[self._thread])
        files = [frame.f_code.co_filename for frame, _ in stack]
        if not _is_own_work(files):
            return False
        if thread != self._thread:  # It cannot be asked, and only a wait for a GPU spins.
            return has_moved_bytes or not _uses_gpu()
        return has_moved_bytes or _is_torch_on_cpu(files[0]) or self._has_run_python()

    def _worker(self) -> tuple[int, int]:
        return [(self._thread, self._clock), *_followed][-1]

    def _is_waiting(self) -> bool:
        """An older wait is a request that an earlier run in this process has abandoned."""
        return any(self._since <= start and time.monotonic() < end for start, end in [*_waits])

    def _has_run_python(self) -> bool:
        """Since it was last asked. A rank that waits for its GPU or for NCCL spins in one call."""
        has_answered = self._has_answered
        if self._can_ask:
            self._has_answered = False
            # No real signal, so no call is cut short.
            _thread.interrupt_main(self._signal)  # type: ignore[arg-type]
        return has_answered

    def _answer(self, *_: object) -> None:
        self._has_answered = True

    def _effort_so_far(self) -> tuple[int, float]:
        # Weights are mapped into memory, and so are read through page faults.
        mapped = resource.getrusage(resource.RUSAGE_SELF).ru_majflt * resource.getpagesize()
        seconds = 0.0
        with suppress(OSError):  # A followed thread may just have ended.
            seconds = time.clock_gettime(self._worker()[1])
        return mapped + _bytes_moved(str(os.getpid())), seconds


def _is_own_work(files: Sequence[str]) -> bool:
    """`files` are those of a stack, from its innermost frame on."""
    ours = next((i for i, file in enumerate(files) if file.startswith(PACKAGE)), 0)
    runs_users_code = CALLER_OF_USER_CODE in files or any(map(is_users, files[:ours]))
    # In a wait for other ranks, the bytes are those of a tracker or another thread beside the work.
    return not runs_users_code and files[ours] != COLLECTIVES


def _is_torch_on_cpu(file: str) -> bool:
    """There, a whole backward pass is one call."""
    return "/torch/autograd/" in file and not _uses_gpu()


def _uses_gpu() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()


def _bytes_moved(process: str) -> int:
    """With the processes that it started, since vLLM loads a model in one of its own."""
    total, folder = 0, Path("/proc", process)
    with suppress(OSError):
        counts = dict(line.split(": ") for line in (folder / "io").read_text().splitlines())
        total += sum(int(counts.get(kind, 0)) for kind in ("rchar", "wchar", "read_bytes"))
        total += sum(map(_bytes_moved, (folder / f"task/{process}/children").read_text().split()))
    return total


@contextmanager
def sending(pipe: int) -> Iterator[None]:
    """In a child process: write a byte for each tick in which it has advanced."""
    os.set_inheritable(pipe, False)
    monitor, ended, tick = Monitor(), threading.Event(), tick_seconds()

    def send() -> None:
        with suppress(OSError):
            while not ended.wait(tick):
                if monitor.has_advanced():
                    os.write(pipe, b"\n")

    threading.Thread(target=send, daemon=True).start()
    try:
        with monitor.asking():
            yield
    finally:
        ended.set()
