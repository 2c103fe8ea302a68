"""One program in bubblewrap, and the watch over its limits."""

import os
import secrets
import select
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from refine_core.config import environment
from refine_core.errors import TransientError
from refine_core.sandbox import interpreter
from refine_core.sandbox.syscalls import seccomp_filter
from refine_core.telemetry import life

THREADS = 32
DISK_BYTES = 64 << 20
FILES = 10_000
_KEPT_BYTES = 1 << 16
_TICK_SECONDS = 0.05
_START_SECONDS = 120
_VARIABLES = {
    "HOME": "/tmp",
    "LC_ALL": "C",
    "LD_LIBRARY_PATH": interpreter.LIBRARIES,
    "MALLOC_ARENA_MAX": "1",  # Each further arena would take 64 MB of the address space.
    "PYTHONHASHSEED": "0",
    "PYTHONHOME": interpreter.HOME,
    "PYTHONUTF8": "1",
}


class StartError(TransientError):
    """The sandbox failed before it ran any of the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    megabytes: int
    output_bytes: int

    @classmethod
    def of_machine(cls, output_bytes: int) -> "Limits":
        megabytes = environment.whole_number(environment.SANDBOX_MEMORY, 512, 1 << 20, 1024)
        return cls(environment.seconds(environment.SANDBOX_TIME), megabytes, output_bytes)


@dataclass
class Sandbox:
    bwrap: subprocess.Popen[bytes]
    stdout: int
    pid: int = 0
    """The program's, on the host."""
    tmp: int = -1
    output: bytearray = field(default_factory=bytearray)
    """The start of what it printed."""
    printed: int = 0
    cpu_seconds: float = 0
    has_ended: bool = False

    def read(self) -> None:
        chunk = os.read(self.stdout, _KEPT_BYTES)
        self.output += chunk[: _KEPT_BYTES - len(self.output)]
        self.printed += len(chunk)
        self.has_ended = not chunk  # bwrap holds the pipe until the program is gone.

    def sample(self) -> bool:
        """Update `cpu_seconds`, and return whether the program computes or waits for a core."""
        with suppress(FileNotFoundError, ProcessLookupError):
            user, system = _stat(self.pid)[11:13]
            self.cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            threads = Path(f"/proc/{self.pid}/task").iterdir()
            return any(_stat(f"{self.pid}/task/{x.name}")[0] in b"RD" for x in threads)
        return False

    def count_files(self) -> int:
        """The size of a tmpfs does not bound its empty files, which also take memory."""
        usage = os.fstatvfs(self.tmp)
        return usage.f_files - usage.f_ffree

    def status(self) -> int:
        """The exit status, or 128 plus the number of the signal that ended the program."""
        if (status := self.bwrap.wait()) < 0:
            raise TransientError(f"The sandbox was ended from outside, by signal {-status}.")
        return status


@contextmanager
def started(files: Mapping[str, bytes], limits: Limits, channel: int = 0) -> Iterator[Sandbox]:
    """Run `files["main.py"]`, with `channel` as its descriptor 3. All is gone afterwards."""
    with ExitStack() as stack:
        try:
            sandbox = _start(stack, files, limits, channel)
        except OSError as error:
            raise StartError(f"The sandbox did not start: {error}") from None
        yield sandbox


@life.own_limit()
def watch(sandboxes: Sequence[Sandbox], limits: Limits) -> str | None:
    """Wait until the first one ends. Return the limit that they hit together, if any.

    Their time is what they compute, plus the ticks in which all sleep. So a busy machine costs
    them nothing.
    """
    asleep, next_tick = 0.0, time.monotonic() + _TICK_SECONDS
    while not sandboxes[0].has_ended:
        pipes, poll = {x.stdout: x for x in sandboxes if not x.has_ended}, select.poll()
        for pipe in pipes:
            poll.register(pipe, select.POLLIN)
        for pipe, _ in poll.poll(max(0, next_tick - time.monotonic()) * 1000):
            pipes[pipe].read()
        if any(x.printed > limits.output_bytes for x in sandboxes):
            return f"The program printed more than the limit of {limits.output_bytes:,} bytes."
        if any(x.count_files() > FILES for x in sandboxes):
            return f"The program made more than the limit of {FILES:,} files."
        if time.monotonic() >= next_tick:
            next_tick = time.monotonic() + _TICK_SECONDS
            are_busy = [x.sample() for x in pipes.values()]
            asleep += 0 if any(are_busy) else _TICK_SECONDS
            if asleep + sum(x.cpu_seconds for x in sandboxes) > limits.seconds:
                return f"The program ran longer than the time limit of {limits.seconds:g} s."
    return None


def is_root() -> bool:
    """The machine's own, and not that of a rootless container."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] == "4294967295"


def script(name: str) -> bytes:
    return (Path(__file__).with_name("inside") / name).read_bytes()


def _start(stack: ExitStack, files: Mapping[str, bytes], limits: Limits, channel: int) -> Sandbox:
    control, inner_control = map(stack.enter_context, socket.socketpair())
    control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    control.settimeout(_START_SECONDS)
    files = {"launcher.py": script("launcher.py"), **files}
    copies = {name: _descriptor_of(stack, content) for name, content in files.items()}
    seccomp = _descriptor_of(stack, seccomp_filter())
    with inner_control:
        bwrap = subprocess.Popen(
            _command(copies, seccomp, limits, channel),
            stdin=inner_control.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[*copies.values(), seccomp, *filter(None, [channel])],
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )
    stack.enter_context(bwrap)
    stack.callback(bwrap.kill)
    assert bwrap.stdout
    is_ready, credentials, *_ = control.recvmsg(1, socket.CMSG_SPACE(struct.calcsize("3i")))
    if not is_ready:
        said = bwrap.stdout.read().decode(errors="replace").strip()
        raise OSError(said[-500:] or f"bwrap ended with status {bwrap.wait()}")
    pid = struct.unpack("3i", credentials[0][2])[0]
    init = int(_stat(pid)[1])
    stack.callback(_end, bwrap, init)
    tmp = os.open(f"/proc/{init}/root/tmp", os.O_RDONLY)
    stack.callback(os.close, tmp)
    control.sendall(b"!")
    return Sandbox(bwrap, bwrap.stdout.fileno(), pid, tmp)


def _command(files: Mapping[str, int], seccomp: int, limits: Limits, channel: int) -> list[str]:
    # No limit on threads binds root, so its programs become a user that nobody else is.
    user = (1 << 30) + secrets.randbelow(1 << 30) if is_root() else 0
    rights = "--cap-add CAP_SETUID --cap-add CAP_SETGID" if user else "--unshare-user"
    options = f"""
        --cap-drop ALL {rights} --seccomp {seccomp} --die-with-parent --new-session --clearenv
        --unshare-pid --unshare-net --unshare-ipc --unshare-uts --hostname sandbox
        --dir /dev --dev-bind /dev/null /dev/null --dev-bind /dev/urandom /dev/urandom
        --perms 1777 --size {DISK_BYTES} --tmpfs /tmp --chdir /tmp
    """.split()
    for name, value in _VARIABLES.items():
        options += ["--setenv", name, value]
    for name, descriptor in files.items():
        options += ["--perms", "0444", "--file", str(descriptor), f"/{name}"]
    # The kernel's limit on time is for a host that has stopped watching. bwrap takes one thread.
    numbers = (
        user,
        channel,
        int(limits.seconds) + 10,
        limits.megabytes << 20,
        THREADS + (not user),
    )
    python = [interpreter.PYTHON, "-BPSu", "/launcher.py", *map(str, numbers)]
    return ["bwrap", *options, *interpreter.mounts(), "--remount-ro", "/", *python]


def _end(bwrap: subprocess.Popen[bytes], init: int) -> None:
    """bwrap outlives the first process of its namespace, and that one outlives all others."""
    if bwrap.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(init, signal.SIGKILL)
        bwrap.wait()


def _descriptor_of(stack: ExitStack, content: bytes) -> int:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file.fileno()


def _stat(process: int | str) -> list[bytes]:
    """The fields that follow its name, from the state on."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
