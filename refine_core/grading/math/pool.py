"""A pool of workers such as `algebra`, usable from any thread.

The workers are plain subprocesses, because multiprocessing would either fork a process that holds
torch's threads or import the caller's script a second time.
"""

import atexit
import json
import os
import queue
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from refine_core.errors import RefineError
from refine_core.telemetry import life

Outcome = bool | str
"""A task's result, or the reason why there is none."""
_MEMORY_BYTES = 3 * 2**30


class _Worker:
    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[str] | None = None

    def ask(self, task: str, arguments: Sequence[str], seconds: float) -> Outcome:
        if self._process is None or self._process.poll() is not None:
            self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([task, arguments, seconds]), file=process.stdin, flush=True)
            if line := process.stdout.readline():
                outcome: Outcome = json.loads(line)
                return outcome
        code = process.wait()
        if code == -signal.SIGTERM:  # Sent to all of a run's processes; its last step still counts.
            return self.ask(task, arguments, seconds)
        if code == -signal.SIGPROF:
            return f"grader time-out after {seconds:g} s"
        return f"grader error: its process ended with status {code}"

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _start(self) -> None:
        self.close()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
        )
        assert self._process.stdout
        greeting = self._process.stdout.readline()
        if not greeting and self._process.wait() == -signal.SIGTERM:
            self._start()
        elif greeting.strip() != "ready":
            raise RefineError("The grader's process did not start. Its own error is above.")


class Pool:
    """Workers start when first needed. A deadline counts only the CPU time of its own task."""

    def __init__(self, size: int, module: str = "refine_core.grading.math.algebra") -> None:
        self._workers = [_Worker(module) for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def map(self, task: str, requests: Sequence[Sequence[str]], seconds: float) -> list[Outcome]:
        def ask(arguments: Sequence[str]) -> Outcome:
            worker = self._idle.get()
            try:
                return worker.ask(task, arguments, seconds)
            finally:
                self._idle.put(worker)
                life.mark()

        with ThreadPoolExecutor(len(self._workers)) as threads:
            return list(threads.map(ask, requests))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(*functions: Callable[..., Outcome]) -> None:
    """A worker's loop. A request names one of the functions."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS does not take this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    tasks = {function.__name__: function for function in functions}
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        task, arguments, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = tasks[task](*arguments)
        except Exception as error:  # Whatever a library raises leaves the answer unscored.
            reply = f"grader error: {type(error).__name__}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


@cache
def shared_pool() -> Pool:
    pool = Pool(min(8, os.cpu_count() or 1))
    atexit.register(pool.close)
    return pool
