"""What a worker measures, and sends to its runner as lines of JSON."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from refine_core.config.ranks import Ranks
from refine_core.telemetry import life
from refine_core.telemetry.catalog import CATALOG

_SEND_EVERY_SECONDS = 1.0
_GPU_READINGS = 60

_lock = threading.RLock()
_values: dict[tuple[str, ...], float] = {}
_gpu_readings: deque[float] = deque(maxlen=_GPU_READINGS)
_phase, _phase_since = "other", time.monotonic()
_is_idle = _is_held = False


def record(name: str, value: float, *labels: str) -> None:
    """`labels` are the values of the metric's own labels, but for the rank."""
    with _lock:
        _values[name, *labels] = float(value)


def add(name: str, amount: float, *labels: str) -> None:
    with _lock:
        record(name, _values.get((name, *labels), 0) + amount, *labels)


def made_progress() -> None:
    record("progress_timestamp_seconds", time.time())
    life.mark()


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Time spent in an inner phase counts for that one alone."""
    outer = _phase
    _switch(outer if _is_held else name)
    try:
        yield
    finally:
        _switch(outer)


@contextmanager
def idle() -> Iterator[None]:
    """For a wait in which this rank's device neither samples nor trains."""
    global _is_idle
    _switch()
    outer, _is_idle = _is_idle, not _is_held
    try:
        yield
    finally:
        _switch()
        _is_idle = outer


@contextmanager
def waiting_for_tools() -> Iterator[None]:
    with phase("tools"), idle():
        yield


@contextmanager
def holding_phase() -> Iterator[None]:
    """While another thread does this phase's work, what is done beside it counts for no other."""
    global _is_held
    _is_held = True
    try:
        yield
    finally:
        _is_held = False


def idle_seconds() -> float:
    with _lock:
        return _values.get(("idle_seconds_total",), 0.0)


def _switch(to: str | None = None) -> None:
    global _phase, _phase_since
    with _lock:
        now = time.monotonic()
        add("phase_seconds_total", now - _phase_since, _phase)
        add("idle_seconds_total", (now - _phase_since) * _is_idle)
        _phase, _phase_since = to or _phase, now


@contextmanager
def sending(pipe: int | None, ranks: Ranks) -> Iterator[None]:
    """Send all values now and then, and at the end. Other ranks send only their own."""
    if pipe is None:
        yield
        return
    os.set_inheritable(pipe, False)
    ended = threading.Event()

    def send() -> None:
        with suppress(OSError), os.fdopen(pipe, "w", buffering=1) as lines:
            is_last = False
            while not is_last:
                is_last = ended.wait(_SEND_EVERY_SECONDS)
                print(json.dumps(_snapshot(ranks)), file=lines)

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _snapshot(ranks: Ranks) -> list[tuple[tuple[str, ...], float]]:
    _switch()
    with suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        record("memory_bytes", pages * os.sysconf("SC_PAGE_SIZE"), "host")
    with suppress(KeyError, AttributeError):  # torch may be absent, or half imported.
        if (cuda := sys.modules["torch.cuda"]).is_initialized():
            record("memory_bytes", cuda.memory_reserved(ranks.local), "gpu")
            _record_utilization(cuda, ranks.local)
    with _lock:
        return [
            ((*key, str(ranks.rank)) if is_own else key, value)
            for key, value in _values.items()
            if (is_own := "rank" in CATALOG[key[0]].labels) or ranks.leads
        ]


def _record_utilization(cuda: Any, index: int) -> None:
    """One reading covers at most a second, and a scrape would miss all but the last."""
    with suppress(Exception):  # nvidia-ml-py may be absent, and a MIG slice has no such figure.
        _gpu_readings.append(cuda.utilization(index) / 100)
        record("gpu_utilization_ratio", sum(_gpu_readings) / len(_gpu_readings))
