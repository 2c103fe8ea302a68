"""The seccomp filter: the system calls that a sandboxed program may make.

It allows threads and no second process, so the limits of one process bound the whole program. It
also leaves out what holds memory beyond those limits, such as memfd_create and System V's calls.
"""

import ctypes
import errno
import mmap
import os
import tempfile
from functools import cache

_ALLOWED = """
    read readv pread64 write writev pwrite64 lseek open openat close close_range dup dup2 dup3
    fcntl flock ioctl pipe pipe2 sendfile fsync fdatasync truncate ftruncate getdents64 getcwd
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat
    chmod fchmod fchmodat utimensat umask
    brk munmap mremap mprotect madvise msync
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    socketpair sendto recvfrom getsockname getpeername getsockopt shutdown
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait
    sigaltstack restart_syscall kill tgkill alarm setitimer getitimer pause
    futex set_robust_list set_tid_address rseq arch_prctl sched_yield
    time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep times getrusage
    getpid getppid gettid getuid geteuid getgid getegid getrlimit getrandom uname
    setuid setgid setgroups personality execve wait4 exit exit_group
"""
_CLONE_THREAD = 0x10000
_ALLOWED_IF = [  # The call, an argument's place, a mask, and what the masked argument must be.
    ("clone", 0, _CLONE_THREAD, _CLONE_THREAD),
    ("prlimit64", 0, 0xFFFFFFFF, 0),
    # Shared anonymous memory stays allocated when most of it is unmapped, and so is not counted.
    ("mmap", 3, mmap.MAP_SHARED, 0),
    ("mmap", 3, mmap.MAP_ANONYMOUS, 0),
]
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def seccomp_filter() -> bytes:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    # An unlisted call seems not to exist, which makes the C library fall back to an older one.
    context = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.ENOSYS))

    def check(status: int) -> None:
        if status:
            raise OSError(f"libseccomp failed: {os.strerror(-status)}")

    def add(action: int, name: str, only_if: _Comparison | None = None) -> None:
        # A call that this processor lacks has a negative number.
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:
            conditions = (1, ctypes.byref(only_if)) if only_if else (0, None)
            check(library.seccomp_rule_add_array(context, action, number, *conditions))

    for name in _ALLOWED.split():
        add(_ALLOW, name)
    for name, place, mask, value in _ALLOWED_IF:
        add(_ALLOW, name, _Comparison(place, _MASKED_EQUAL, mask, value))
    for name in ("fork", "vfork", "socket"):
        add(_FAIL_WITH | errno.EPERM, name)
    add(_FAIL_WITH | errno.EPERM, "clone", _Comparison(0, _MASKED_EQUAL, _CLONE_THREAD, 0))
    with tempfile.TemporaryFile() as file:
        check(library.seccomp_export_bpf(context, file.fileno()))
        library.seccomp_release(context)
        file.seek(0)
        return file.read()
