"""`refine` in processes that are forked, and so need not import torch again, which takes seconds.

A fork server has the libraries loaded. The command is forked from it, and each stage from the
command. Tests of how processes start and end use `REFINE` itself.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

_FORKED = ("refine_core.runs.launch.worker", "refine_core.runs.checks.model_process")
_READ_AT_IMPORT = ("PYTHON", "HF_", "OMP_", "TRANSFORMERS_", "HOME", "LANG", "LC_")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "refine_core.training.trainer",
        "refine_core.runs.runner",
        "refine_core.runs.checks.model",
        "transformers.models.llama.modeling_llama",
        "transformers.models.t5.modeling_t5",
        "openai",
    ]
)


def _import_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


_AT_START = _import_settings()


def can_fork(arguments):
    """Several ranks each get their own count of threads, which torch reads as it is imported."""
    return _import_settings() == _AT_START and not any("--nproc" in each for each in arguments)


def run(arguments, cwd):
    with TemporaryDirectory() as folder:
        files = Path(folder, "out"), Path(folder, "err")
        given = (arguments, Path(cwd).absolute(), dict(os.environ), files)
        (process := _CONTEXT.Process(target=_command, args=given)).start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, files))


def _command(arguments, cwd, environment, files):
    for number, path in enumerate(files, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    subprocess.Popen = _Popen
    _run_module("refine_core", arguments, environment)


class _Popen(subprocess.Popen):
    def __init__(self, *given, **named):
        self._environment = named.get("env") or dict(os.environ)
        super().__init__(*given, **named)

    def _execute_child(self, command, *rest):
        if len(command) < 4 or command[3] not in _FORKED:
            return super()._execute_child(command, *rest)
        sys.stdout.flush()
        self.pid, self._child_created = os.fork(), True
        if not self.pid:
            os.dup2(2, 1)
            for number in (signal.SIGTERM, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            _run_module(command[3], command[4:], self._environment)
        return None


def _run_module(name, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, code = [name, *arguments], 0
    sys.modules.pop(name if name in _FORKED else "", None)
    try:
        runpy.run_module(name, run_name="__main__")
    except SystemExit as exit_:
        code = exit_.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
