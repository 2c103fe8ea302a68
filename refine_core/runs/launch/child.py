"""A Python process that answers one request of the runner's, and logs through the runner."""

import ctypes
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

from refine_core.runs.launch.output import Output, is_redirected
from refine_core.signals import shielding_children
from refine_core.telemetry import life, messages

DUMP_SIGNAL = signal.SIGURG
"""It does no harm to a child that is not ready for it yet."""
CHILDREN: list["Child"] = []
"""Those whose `spawned` block is open."""

_MFD_CLOEXEC = 1
_signs = 0


@dataclass(eq=False)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    file: BinaryIO
    """Holds the request, and then the reply. It is in memory, since the disk may be full."""
    stacks: BinaryIO
    """Where it writes the stack of each thread on `DUMP_SIGNAL`."""
    output: Output

    def reply(self) -> dict[str, Any]:
        """Empty if the process ended without one."""
        content = os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size, 0)
        with suppress(ValueError, KeyError):
            return dict(json.loads(content)["reply"])
        return {}


@contextmanager
def spawned(
    name: str,
    module: str,
    request: Any,
    env: Mapping[str, str] | None = None,
    shared: Iterable[int | None] = (),
    quiet: bool = False,
) -> Iterator[Child]:
    """Run a module that calls `answer`, with the `shared` descriptors. It ends with the block."""
    level = messages.SILENT if quiet else messages.LOGGER.getEffectiveLevel()
    with (
        memory_file() as file,
        memory_file() as stacks,
        pipe_to(messages.relay) as log,
        pipe_to(_count_signs) as signs,
    ):
        sent = {"request": request, "parent": os.getpid(), "log": [log, level]}
        file.write(json.dumps(sent | {"signs": signs, "stacks": stacks.fileno()}).encode())
        own = [file.fileno(), stacks.fileno(), log, signs]
        with ExitStack() as stack:
            with shielding_children():
                process = stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", module, str(file.fileno())],
                        env=env,
                        stdin=subprocess.DEVNULL,
                        # Standard output is for results. On a terminal, the child draws its bar.
                        stdout=2 if os.isatty(2) and not is_redirected() else subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        pass_fds=[*own, *(each for each in shared if each is not None)],
                    )
                )
                stack.callback(process.kill)
            output = Output(process.stdout)
            CHILDREN.append(child := Child(name, process, file, stacks, output))
            try:
                yield child
            finally:
                process.kill()
                CHILDREN.remove(child)
                output.drain()


def signs_heard() -> int:
    """How many signs of life all children have given. To start is one."""
    return _signs


def _count_signs(lines: IO[bytes]) -> None:
    global _signs
    _signs += 1
    with lines:
        for _ in lines:
            _signs += 1


def answer(work: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """In the child: call `work` with the request's keys, and write back what it returns."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with os.fdopen(int(sys.argv[1]), "r+b", 0) as file:
        file.seek(0)
        sent = json.load(file)
        threading.Thread(target=_end_with, args=(sent["parent"],), daemon=True).start()
        messages.log_to_parent(*sent["log"])
        os.set_inheritable(sent["stacks"], False)
        faulthandler.register(DUMP_SIGNAL, sent["stacks"])
        with life.sending(sent["signs"]):
            reply = work(**sent["request"])
        file.seek(0)
        file.truncate()
        file.write(json.dumps({"reply": reply}).encode())
    sys.stdout.flush()
    sys.stderr.flush()
    return reply


@contextmanager
def pipe_to(read: Callable[[IO[bytes]], None]) -> Iterator[int]:
    """Yield a descriptor for a child to write to. A thread calls `read` on the other end."""
    ours, theirs = os.pipe()
    (reader := threading.Thread(target=read, args=(os.fdopen(ours, "rb"),), daemon=True)).start()
    try:
        yield theirs
    finally:
        os.close(theirs)
        reader.join(1)  # A process that the child forked may hold the pipe open.


def memory_file() -> BinaryIO:
    """`os.memfd_create` is missing from Pythons that are built for an old glibc, as conda's is."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"order", _MFD_CLOEXEC)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return os.fdopen(descriptor, "r+b", 0)


def _end_with(parent: int) -> None:
    """A worker whose runner was killed would train on unseen, and keep the run locked."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
