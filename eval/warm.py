"""Starts `refine` without its imports, which take most of a tiny run's time.

One process imports the libraries, and each command is a fork of it. So is each `python -m` that a
command starts. They remain processes of their own, with the usual parents, signals and exit codes.

This file imports nothing of Refine's by name, and so serves any version of it.
"""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fcntl import F_DUPFD, fcntl
from pathlib import Path
from typing import IO, Any, NoReturn, Self

_PACKAGE = "refine_core"
_LIBRARIES = (
    *("transformers.models.llama.modeling_llama", "transformers.models.t5.modeling_t5"),
    *("peft", "deepspeed", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
)
# The libraries read these as they are imported.
_EARLY = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "TORCH_CPP_LOG_LEVEL": "ERROR"}
_PR_SET_CHILD_SUBREAPER = 36
_SPARE_DESCRIPTORS = 200
_set_by_imports: dict[str, str] = {}


class _Line:
    """Carries JSON and open files to another process."""

    def __init__(self, end: socket.socket) -> None:
        self.end, self._lock = end, threading.Lock()

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    def send(self, value: object, files: Sequence[int] = ()) -> None:
        socket.send_fds(self.end, [json.dumps(value).encode()], files)

    def receive(self) -> tuple[Any, list[int]]:
        message, files, *_ = socket.recv_fds(self.end, 2**18, 32)
        if not message:
            raise ConnectionError("The process that forks has ended.")
        return json.loads(message), files

    def ask(self, value: object, files: Sequence[int] = ()) -> Any:
        with self._lock:
            self.send(value, files)
            return self.receive()[0]

    def start(
        self, words: Sequence[object], cwd: object, env: Mapping[str, str], files: Mapping[int, int]
    ) -> int:
        """Run `python -m WORDS` with each of our `files` under its key. Return its process id."""
        order = {"words": [*map(str, words)], "cwd": str(cwd), "env": dict(env), "files": [*files]}
        return int(self.ask(order, [*files.values()]))


class Process:
    """A command in a session of its own, with as much of `Popen` as its callers use."""

    def __init__(self, line: _Line, pid: int) -> None:
        self._line, self.pid = line, pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._line.ask(self.pid)
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(_PACKAGE, timeout)
            time.sleep(0.01)
        return code


class Warm:
    """`code` is the folder that holds the package. By default it is the one around this file."""

    def __init__(self, code: Path = Path(__file__).parents[1]) -> None:
        self._env = _EARLY | {"PYTHONPATH": str(code)}
        self._line, theirs = _Line.pair()
        with theirs.end:
            self._server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.end.fileno())],
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.end.fileno()],
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._line.end.close()
        self._server.kill()
        self._server.wait()

    def start(
        self,
        arguments: Sequence[object],
        cwd: Path,
        env: Mapping[str, str],
        log: IO[Any],
        out: IO[Any] | None = None,
    ) -> Process:
        files = {1: (out or log).fileno(), 2: log.fileno()}
        pid = self._line.start([_PACKAGE, *arguments], cwd, {**env, **self._env}, files)
        return Process(self._line, pid)


def _import_all() -> None:
    before = {*os.environ.items()}
    gc.disable()
    package = importlib.import_module(_PACKAGE)
    own = [module.name for module in pkgutil.walk_packages(package.__path__, f"{_PACKAGE}.")]
    for name in [*_LIBRARIES, *own]:
        with suppress(ImportError):  # An extra that is not installed.
            if not name.endswith("__main__"):
                importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _set_by_imports.update(os.environ.items() - before)


def _serve(line: _Line, hands_over: bool) -> NoReturn:
    """Fork for each order. If it `hands_over`, its own parent adopts them; else it is asked."""
    while True:
        try:
            order, files = line.receive()
        except ConnectionError:
            os._exit(0)
        if isinstance(order, int):
            ended, status = os.waitpid(order, os.WNOHANG)
            line.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        ours, theirs = _Line.pair()
        if not (child := os.fork()):
            line.end.close()
            ours.end.close()
            if not hands_over:
                os.setsid()
            elif os.fork():
                os._exit(0)
            with theirs.end, suppress(ConnectionError):
                theirs.ask(os.getpid())  # The answer comes once it has its last parent.
            _become(order, files)
        theirs.end.close()
        if hands_over:
            os.waitpid(child, 0)
        with ours.end, suppress(ConnectionError):
            line.send(ours.receive()[0])
            ours.send(None)
        for file in files:
            os.close(file)


def _become(order: dict[str, Any], files: list[int]) -> NoReturn:
    code: Any = 1
    try:
        moved = [fcntl(file, F_DUPFD, _SPARE_DESCRIPTORS) for file in files]
        for file in files:
            os.close(file)
        for number, file in zip(order["files"], moved, strict=True):
            os.dup2(file, number)
            os.close(file)
        os.chdir(order["cwd"])
        os.environ.clear()
        os.environ.update(_set_by_imports | order["env"])
        _fork_from_now_on(order["files"])
        sys.argv = order["words"]
        sys.modules.pop(sys.argv[0] if "." in sys.argv[0] else "", None)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)


_Popen: Any = subprocess.Popen


def _fork_from_now_on(own_files: Sequence[int]) -> None:
    """Children come from a copy that is made now, before there are threads, locks or caches."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    line, theirs = _Line.pair()
    if not os.fork():
        line.end.close()
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in own_files:  # It must hold no lock, and keep no pipe from ending.
            os.dup2(nothing, number)
        _serve(theirs, hands_over=True)
    theirs.end.close()

    class Forked(_Popen):  # type: ignore[misc]
        def _execute_child(self, words: Any, *more: Any) -> None:
            kept, cwd, env, ends = *more[3:6], more[9:15]
            if [*words[:3]] == [sys.executable, "-P", "-m"]:
                streams = enumerate((ends[0], ends[3], ends[5]))
                files = {n: n if file < 0 else file for n, file in streams} | {n: n for n in kept}
                with suppress(ConnectionError):  # A signal to the whole group ends the copy.
                    self.pid = line.start(words[3:], cwd or Path.cwd(), env or os.environ, files)
                    self._child_created = True
                    self._close_pipe_fds(*ends)
                    return
            super()._execute_child(words, *more)

    subprocess.Popen = Forked  # type: ignore[misc]


if __name__ == "__main__":
    _import_all()
    _serve(_Line(socket.socket(fileno=int(sys.argv[1]))), hands_over=False)
