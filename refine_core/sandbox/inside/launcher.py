"""The first code in a sandbox: it takes on the limits, reports to the host, and runs /main.py.

The report comes before any foreign code, which therefore cannot pose as a fault of the sandbox.
"""

import _thread
import os
import resource
import site
import sys

_STACK_BYTES = 8 << 20
_OPEN_FILES = 64
_CHANNEL = 3
_ADDR_NO_RANDOMIZE = 0x0040000


def confine(user: int, channel: int, seconds: int, memory: int, threads: int) -> None:
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if channel:
        os.dup2(channel, _CHANNEL)
    os.closerange(_CHANNEL + bool(channel), 1 << 16)
    for kind, limit in {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_NPROC: threads,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_SIGPENDING: threads,
        resource.RLIMIT_CORE: 1,  # Unlike 0, this also keeps a dump from the host's crash handler.
    }.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)


def restart_at_fixed_addresses() -> None:
    """Addresses show in a `repr`, and decide the order of a set of objects."""
    import ctypes

    ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)
    os.execv(sys.executable, sys.orig_argv[: 1 - len(sys.argv)])


def wait_for_host() -> None:
    empty = os.open(os.devnull, os.O_RDONLY)
    os.write(0, b"!")
    if not os.read(0, 1):
        sys.exit(1)
    os.dup2(empty, 0)
    os.close(empty)


def run(path: str) -> None:
    import random

    _thread.stack_size(_STACK_BYTES)
    sys.argv = [path]
    sys.path += ["/", ""]
    sys.modules["__main__"] = main = type(sys)("__main__")
    main.__file__ = path
    site.setquit()
    random.seed(0)
    try:
        with open(path, "rb") as file:  # noqa: PTH123  (pathlib is slow to import.)
            code = compile(file.read(), path, "exec")
        exec(code, vars(main))
    except Exception as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        confine(*map(int, sys.argv[1:]))
        restart_at_fixed_addresses()
    wait_for_host()
    run("/main.py")
