"""Starting a stage's process, and learning how it ended."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refine_core.errors import InputError, RefineError, StoppedError, TransientError
from refine_core.stages import Summary

_ERRORS = {kind.exit_code: kind for kind in (RefineError, InputError, TransientError)}
_STOPPED = "Stopped by SIGTERM. Run the same command again to resume."
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would hand each large tensor back to the kernel, and fault it in again on every step.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}


def run_worker(folder: Path, stage: str, lock: int) -> Summary:
    """Return the stage's summary, or raise its error. The worker shares the run's lock."""
    with tempfile.TemporaryDirectory() as scratch, stop_on_sigterm():
        outcome_file = Path(scratch) / "outcome.json"
        command = [sys.executable, "-P", "-m", "refine_core.runs.worker"]
        with subprocess.Popen(
            [*command, str(folder), stage, str(outcome_file), str(os.getpid())],
            env=_ENVIRONMENT | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=2,  # Standard output is for results.
            pass_fds=[lock],
        ) as worker:
            try:
                status = worker.wait()
            finally:
                worker.kill()
        if not outcome_file.exists():
            raise _unexplained(stage, status)
        outcome = json.loads(outcome_file.read_bytes())
    if "error" in outcome:
        raise _ERRORS[outcome["exit_code"]](outcome["error"])
    summary: Summary = outcome["summary"]
    return summary


@contextmanager
def stop_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `StoppedError`. Only the main thread can."""

    def stop(*_: object) -> None:
        raise StoppedError(_STOPPED)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _unexplained(stage: str, status: int) -> RefineError:
    if status == -signal.SIGTERM:
        return StoppedError(_STOPPED)
    if status == -signal.SIGKILL:
        return RefineError(
            f"The stage {stage} was killed, most likely for lack of memory. Lower its "
            "per_device_train_batch_size or its batch_size, then run again."
        )
    return RefineError(f"The stage {stage} crashed with status {status}. Its output is above.")
