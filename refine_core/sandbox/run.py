"""Running a program in the sandbox, or refusing to where there is none."""

import os
import shutil
import signal
import sys
import threading
from dataclasses import dataclass
from functools import cache

from refine_core.errors import InputError
from refine_core.sandbox.process import THREADS, Limits, StartError, is_root, started, watch

OUTPUT_BYTES = 10_000
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
AT_ONCE = min(_CORES, 8)
SLOTS = threading.BoundedSemaphore(AT_ONCE)
_INSTALL = (
    "Install bubblewrap 0.7 or newer and libseccomp: `apt-get install bubblewrap libseccomp2`, or "
    "`dnf install bubblewrap libseccomp`."
)
_ALLOW_NAMESPACES = (
    "It needs user namespaces. In Docker, add `--security-opt seccomp=unconfined --security-opt "
    "apparmor=unconfined`, and in a pod set both profiles to Unconfined. On Ubuntu, give bwrap an "
    "AppArmor profile that allows `userns`. Elsewhere, set the sysctl user.max_user_namespaces "
    "above 0. docs/sandbox.md has the steps."
)
_COUNT_THREADS = f"""
import _thread, json, os, time
try:
    for count in range({2 * THREADS}):
        _thread.start_new_thread(time.sleep, (60,))
except RuntimeError:
    print(0 < count < {THREADS})
os._exit(0)  # Python may crash if it ends in good order while threads are still starting.
"""


@dataclass(frozen=True)
class Result:
    output: str
    """The start of stdout and stderr, in the order in which they were written."""
    error: str | None
    """Why the program did not end well, as a sentence for the model."""


def run_python(code: str) -> Result:
    """Run `code` as a script. A fault of the sandbox itself raises TransientError."""
    require_sandbox()
    return _run(code, Limits.of_machine(OUTPUT_BYTES))


@cache
def require_sandbox() -> None:
    """Raise InputError unless this machine can isolate a program."""
    Limits.of_machine(OUTPUT_BYTES)
    if fault := _fault():
        raise InputError(f"Code that a model wrote runs only in a sandbox. {fault}")


def _fault() -> str | None:
    if sys.platform != "linux":
        return "That needs Linux. Run the job in a Linux container or virtual machine."
    if not shutil.which("bwrap"):
        return f"There is no `bwrap` on the PATH. {_INSTALL}"
    try:
        result = _run(_COUNT_THREADS, Limits(60, 1024, OUTPUT_BYTES))
    except StartError as error:
        if "Unknown option" in str(error) or "libseccomp" in str(error):
            return f"{error}\n{_INSTALL}"
        as_user = " Root also needs CAP_SYS_ADMIN, so run as an ordinary user." * is_root()
        return f"{error}\n{_ALLOW_NAMESPACES}{as_user}"
    if result != Result("True\n", None):
        return (
            "A trial of its limits failed. Use Linux 5.14 or newer, as an ordinary user. "
            f"The trial gave: {result.output[-300:].strip() or result.error}"
        )
    return None


def _run(code: str, limits: Limits) -> Result:
    files = {"main.py": code.encode(errors="backslashreplace")}
    with SLOTS, started(files, limits) as sandbox:
        error = watch([sandbox], limits)
        if error and sandbox.printed <= limits.output_bytes:
            return Result("", error)  # How far it got depends on the machine.
        output = sandbox.output[: limits.output_bytes].decode(errors="replace")
        return Result(output, error or _why_failed(sandbox.status(), output, limits))


def _why_failed(status: int, output: str, limits: Limits) -> str | None:
    if not status:
        return None
    if output.rstrip().endswith("MemoryError"):
        return f"The program needed more than the memory limit of {limits.megabytes:,} MB."
    if status - 128 in set(signal.Signals):
        return f"The program was ended by {signal.Signals(status - 128).name}."
    return f"The program ended with exit status {status}."
