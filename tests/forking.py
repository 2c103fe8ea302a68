"""Running `refine` from forks of a process that has torch loaded, which saves seconds each time."""

import atexit
import os
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

from eval.warm import Warm

_READ_AT_IMPORT = ("PYTHON", "HF_", "OMP_", "TRANSFORMERS_", "HOME", "LANG", "LC_")
_LONGEST_RUN = 3600


def _import_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


_AT_START = _import_settings()


def can_fork():
    """vLLM and CUDA need processes that start afresh."""
    is_plain = not (find_spec("vllm") or shutil.which("nvidia-smi"))
    return is_plain and _import_settings() == _AT_START


@cache
def shared():
    atexit.register((warm := Warm()).__exit__)
    return warm


def run(arguments, cwd):
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        code = (
            shared().start(arguments, Path(cwd).absolute(), os.environ, err, out).wait(_LONGEST_RUN)
        )
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, code, out.read(), err.read())
