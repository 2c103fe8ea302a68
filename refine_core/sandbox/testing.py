"""Testing a solution. It gets one sandbox and its tests another, so it cannot reach the verdict."""

import signal
import socket
from contextlib import ExitStack

from refine_core.errors import TransientError
from refine_core.sandbox.process import Limits, StartError, script, started, watch
from refine_core.sandbox.run import SLOTS, require_sandbox

_OUTPUT_BYTES = 10_000_000


def passes(solution: str, tests: str) -> bool:
    """Whether `tests` run to their end. A fault of the sandbox itself raises TransientError."""
    require_sandbox()
    limits = Limits.of_machine(_OUTPUT_BYTES)
    with SLOTS, ExitStack() as stack:
        try:
            ends = [*map(stack.enter_context, socket.socketpair())]
        except OSError as error:
            raise StartError(f"The sandbox did not start: {error}") from None
        sandboxes = []
        for (side, source), end in zip(
            {"tests": tests, "solution": solution}.items(), ends, strict=True
        ):
            files = {
                "main.py": script(f"{side}_side.py"),
                "remote.py": script("remote.py"),
                f"{side}.py": source.encode(errors="backslashreplace"),
            }
            with end:
                sandboxes.append(stack.enter_context(started(files, limits, end.fileno())))
        if watch(sandboxes, limits):
            return False
        status = sandboxes[0].status()
        if status and sandboxes[1].bwrap.poll() is not None:
            sandboxes[1].status()
        if status == 128 + signal.SIGKILL:
            raise TransientError("The tests were killed from outside, perhaps for lack of memory.")
        return status == 0
