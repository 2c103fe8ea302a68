"""Each flood is bounded, so that a hole in a limit fails a test and not the machine."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from refine_core.errors import InputError, TransientError
from refine_core.sandbox import process
from refine_core.sandbox.run import AT_ONCE, OUTPUT_BYTES, Result, require_sandbox, run_python
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("sandbox")
RELAY = """
import json, sys
from refine_core.sandbox.run import run_python
print(json.dumps(vars(run_python(sys.stdin.read()))))
"""
NOBODY = 65534


@pytest.fixture(scope="module")
def open_copy():
    """Of the package, where any user can read it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "refine_core", Path(folder, "refine_core"), ignore=ignore)
        yield folder


@pytest.fixture(params=["this user", "an ordinary user"])
def run(request, monkeypatch):
    """Root and other users are confined in different ways."""
    monkeypatch.setenv("REFINE_SANDBOX_MEGABYTES", "512")
    if request.param == "this user" or os.getuid():
        return run_python
    python, folder = "/usr/bin/python3", request.getfixturevalue("open_copy")
    if not Path(python).exists() or subprocess.call([python, "-P", "-c", ""]):
        pytest.skip(f"An ordinary user needs Python 3.11 or newer at {python}")

    def as_nobody(code):
        how = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": folder}
        printed = subprocess.check_output([python, "-Ec", RELAY], input=code.encode(), **how)
        return Result(**json.loads(printed))

    return as_nobody


def below(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, children.read_text().split())
    return [each for child in found for each in (child, *below(child))]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def running_below(pid):
    """bwrap, its first process and the program, once that has made /tmp/begun."""
    with suppress(OSError):
        pids = below(pid)
        return pids if pids and Path(f"/proc/{pids[-1]}/root/tmp/begun").exists() else None


def test_an_ordinary_program_runs(run):
    code = """
import asyncio, concurrent.futures, decimal, hashlib, sqlite3, sys, tempfile, zlib
print("é", asyncio.run(asyncio.sleep(0, 1)), sqlite3.connect("db").execute("select 2").fetchone())
print(sum(concurrent.futures.ThreadPoolExecutor(8).map(abs, range(9))), file=sys.stderr)
with tempfile.TemporaryFile() as file:
    print(file.write(b"abc"), __name__)
"""
    assert run(code) == Result("é 1 (2,)\n36\n3 __main__\n", None)


@pytest.mark.parametrize(
    ("code", "output", "error"),
    [
        ("print(1)\n1 / 0", '1\nTraceback (most recent call last):\n  File "/main.py"', "status 1"),
        ("def f(:", '  File "/main.py", line 1', "status 1"),
        ("exit(3)", "", "status 3"),
        ("import os; os.kill(0, 9)", "", "SIGKILL"),
        ("import os; os.write(1, b'bwrap: No permissions\\xff'); exit(1)", "bwrap: ", "status 1"),
        ("print('\ud800'.isascii(), '\0')", "", "status 1"),
    ],
)
def test_a_failure_is_the_programs_own(code, output, error):
    result = run_python(code)
    assert result.output.startswith(output)
    assert error in result.error


def test_a_result_is_the_same_every_time_and_names_no_path_of_the_host(run):
    code = """
import json, os, random
print(object(), {*"abcdef"}, [*map(id, {object(), object()})], os.getpid(), random.random())
json.loads("x")
"""
    first, second = run(code), run(code)
    assert first == second
    assert 'File "/python/lib' in first.output


def test_no_file_or_variable_of_the_host_is_there(run, open_copy, monkeypatch):
    monkeypatch.setenv("PLANTED", "secret")
    (planted := Path(open_copy, "planted")).write_text("secret")
    paths = [*map(str, (planted, ROOT, Path.home(), sys.prefix, "/usr", "/etc", "/proc", "/sys"))]
    code = f"""
import glob, os
print([path for path in {paths} if os.path.lexists(path)], "secret" in str(os.environ))
print(glob.glob("/python/lib*/*/*-packages/*"), os.listdir("/tmp"))
for folder in ("/", "/dev", os.path.dirname(os.__file__)):
    try:
        open(folder + "/new", "w")
    except OSError as error:
        print(error.strerror)
"""
    assert run(code) == Result("[] False\n[] []\n" + "Read-only file system\n" * 3, None)


def test_a_server_of_the_host_cannot_be_reached(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        result = run(f"import socket; socket.socket().connect({server.getsockname()})")
        assert "PermissionError" in result.output
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("flood", "sign"),
    [
        ("x = [bytearray(1 << 20) for _ in range(600)]", "memory limit of 512 MB"),
        ("for _ in range(50): os.fork() or os._exit(0)", "PermissionError"),
        ("os.posix_spawn(sys.executable, ['python', '-c', ''], {})", "PermissionError"),
        ("for _ in range(50): _thread.start_new_thread(time.sleep, (9,))", "can't start new"),
        ("for i in range(80): open(str(i), 'wb').write(bytes(1 << 20))", "No space left"),
        ("for i in range(30_000): open(str(i), 'w').close()", "limit of 10,000 files"),
        ("for _ in range(100): os.pipe()", "Too many open files"),
        ("os.memfd_create('x')", "not implemented"),
        ("mmap.mmap(-1, 1 << 20)", "not implemented"),
        ("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("os.setuid(0)", "OSError|PermissionError"),
    ],
)
def test_a_flood_meets_a_limit(run, flood, sign):
    result = run(
        f"import _thread, mmap, os, resource, sys, time\n_thread.stack_size(1 << 16)\n{flood}"
    )
    assert result.error
    assert any(each in result.output + result.error for each in sign.split("|"))


def test_output_is_cut_at_its_limit():
    assert run_python(f"print('x' * {OUTPUT_BYTES - 1})").error is None
    result = run_python("while True: print('x' * 999)")
    assert result.output == ("x" * 999 + "\n") * 10
    assert "printed more than the limit" in result.error


@pytest.mark.parametrize("wait", ["while True: pass", "time.sleep(600)", "os.kill(0, 19)"])
def test_a_program_that_does_not_end_is_ended(run, monkeypatch, wait):
    monkeypatch.setenv("REFINE_SANDBOX_SECONDS", "0.4")
    before = below(os.getpid())
    result = run(f"import os, time\nprint(time.time())\nos.closerange(0, 9)\n{wait}")
    assert result == Result("", "The program ran longer than the time limit of 0.4 s.")
    assert below(os.getpid()) == before


def test_waiting_for_a_slot_costs_no_time_and_few_run_at_once(monkeypatch):
    monkeypatch.setenv("REFINE_SANDBOX_SECONDS", "1")
    code = "import time; start = time.time(); time.sleep(0.3); print([start, time.time()])"
    with ThreadPoolExecutor(count := 4 * AT_ONCE) as pool:
        results = [*pool.map(run_python, [code] * count)]
    assert {result.error for result in results} == {None}
    spans = [json.loads(result.output) for result in results]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) <= AT_ONCE


def test_waiting_for_a_core_costs_no_time(monkeypatch):
    """It shares a core with three others, so it takes about four times what it computes."""
    monkeypatch.setenv("REFINE_SANDBOX_SECONDS", "0.6")
    cores, spin = os.sched_getaffinity(0), [sys.executable, "-Sc", "while True: pass"]
    os.sched_setaffinity(0, {min(cores)})
    rivals = [subprocess.Popen(spin, start_new_session=True) for _ in range(3)]
    try:
        assert run_python("import time\nwhile time.process_time() < 0.4: pass") == Result("", None)
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()


SLEEPER = "import time; open('begun', 'w'); time.sleep(600)"


def test_nothing_outlives_a_killed_trainer():
    code = f"from refine_core.sandbox.run import run_python; run_python({SLEEPER!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as trainer:
        pids = wait_until(lambda: running_below(trainer.pid))
        trainer.kill()
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_sandbox_that_is_killed_from_outside_is_a_passing_fault():
    def kill():
        own = Path(f"/proc/self/task/{threading.main_thread().native_id}/children")
        children = wait_until(lambda: [x for x in own.read_text().split() if running_below(x)])
        os.kill(int(children[0]), signal.SIGKILL)

    with ThreadPoolExecutor() as pool, pytest.raises(TransientError, match="from outside"):
        pool.submit(kill)
        run_python(SLEEPER)


def test_a_sandbox_that_does_not_start_is_a_passing_fault(monkeypatch):
    monkeypatch.setattr(process.interpreter, "mounts", lambda: ("--ro-bind", "/gone", "/gone"))
    with pytest.raises(TransientError, match=r"did not start: bwrap: .*/gone"):
        run_python("print(1)")


@pytest.mark.parametrize(
    ("said", "fix"),
    [
        (None, "no `bwrap` on the PATH. Install bubblewrap"),
        ("bwrap: Unknown option --size", "Install bubblewrap 0.7 or newer"),
        ("bwrap: setting up uid map: Permission denied", "(?s)uid map.*seccomp=unconfined.*Ubuntu"),
    ],
)
def test_without_isolation_nothing_runs(tmp_path, monkeypatch, said, fix):
    if said:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{said}' >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    require_sandbox.cache_clear()
    with pytest.raises(InputError, match=fix):
        run_python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["REFINE_SANDBOX_SECONDS", "REFINE_SANDBOX_MEGABYTES"])
def test_a_limit_cannot_be_switched_off(monkeypatch, name):
    monkeypatch.setenv(name, "0")
    with pytest.raises(InputError, match=f"{name} is '0'"):
        run_python("")
