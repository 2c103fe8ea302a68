"""Running one side of a comparison in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import Any

from refine_core.errors import RefineError
from refine_core.runs.launch.workers import ALLOCATOR

_PROGRESS = "  | "


def run_process(module: str, order: dict[str, Any], tuned: bool) -> dict[str, Any]:
    """The findings of a module that calls `serve`. `tuned` gives it our allocator settings."""
    environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR}
    environment |= ALLOCATOR if tuned else {}
    # With several GPUs in sight, TRL would multiply its batch by them.
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command, line = [sys.executable, "-m", module], ""
    with TemporaryFile("w+") as given, TemporaryFile("w+") as errors:
        json.dump(order, given)
        given.seek(0)
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True
        ) as process:
            for line in process.stdout or ():
                if line.startswith(_PROGRESS):
                    print(line, end="", flush=True)
        if code := process.returncode:
            errors.seek(0)
            raise RefineError(f"{errors.read()}\nThe side {order['side']} ended with {code}.")
    found: dict[str, Any] = json.loads(line)
    return found


def serve(measure: Callable[[Any], dict[str, Any]]) -> None:
    """Read the order from standard input, and print the findings as a last line of JSON."""
    print(json.dumps(measure(json.load(sys.stdin))))


def show_progress(text: str) -> None:
    """Print a line that `run_process` passes on at once."""
    print(f"{_PROGRESS}{text}", flush=True)
