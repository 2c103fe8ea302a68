"""What counts as standing still, and what as slow. The limits are seconds, the processes real."""

import ctypes
import importlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from refine_core.audit.scored import add_metrics, score
from refine_core.config.job import Endpoint
from refine_core.data.records import Response
from refine_core.data.sources import digest
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.retries import poll
from refine_core.rollouts.tools.calling import Call
from refine_core.runs.launch.watchdog import watching
from refine_core.stages.stage_reward import StageReward
from refine_core.storage.store import FolderStore
from refine_core.telemetry import life
from refine_core.user_code.functions import UserFunction
from tests.helpers import ROOT, job_of, problems, refine, sets
from tests.kube import until
from tests.scripted_server import fault, reply
from tests.tools.test_toolbox import call_all

HANGS = "tests/runs/hangs.py"
LIMIT = 1


@pytest.fixture(autouse=True)
def limit(monkeypatch):
    monkeypatch.setenv("REFINE_STALL_SECONDS", str(LIMIT))


def call(name):
    UserFunction(f"{ROOT / HANGS}:{name}", "scorer")({"completions": [""]})


@pytest.mark.parametrize(
    ("name", "place"), [("asleep", "asleep"), ("awaiting", "a call of your code")]
)
def test_code_that_hangs_in_the_runner_is_named(name, place):
    said = f"stood still for 1 s before its first stage: the runner is in {place}"
    with pytest.raises(TransientError, match=said), watching():
        call(name)


@contextmanager
def script(body):
    code = (
        "import time\nfrom refine_core.runs.launch import watchdog\nfrom tests.runs import hangs\n"
        f"watchdog._ENDING_SECONDS = 2\nwith watchdog.watching():\n    {body}"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_runner_that_cannot_be_interrupted_ends_all_the_same():
    with script("hangs.stubborn([])") as process:
        assert "in stubborn" in process.stderr.read()
        assert process.wait() == 175


def test_the_time_of_a_suspension_does_not_count(monkeypatch):
    monkeypatch.setenv("REFINE_STALL_SECONDS", "3")
    with script("print(flush=True); input(); time.sleep(0.5)") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(5)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n")[1] == ""
        assert process.returncode == 0


def test_to_compute_in_refines_own_code_is_life():
    end = time.monotonic() + 3 * LIMIT
    rows = itertools.repeat(SimpleNamespace(text=[*range(1000)]))
    with watching():
        assert digest(itertools.takewhile(lambda _: time.monotonic() < end, rows))


@pytest.mark.parametrize(("size", "is_life"), [(2**20, True), (100, False)])
def test_a_transfer_is_life_unless_it_only_trickles(tmp_path, size, is_life):
    os.mkfifo(source := tmp_path / "source")
    feed = (
        f"import time\nwith open({str(source)!r}, 'wb', 0) as file:\n"
        f"    for _ in range({15 if is_life else 10**6}): file.write(bytes({size})); time.sleep(.2)"
    )
    with subprocess.Popen([sys.executable, "-c", feed]) as feeder:
        try:
            with watching():
                assert FolderStore(tmp_path).upload(source, "copy").size == 15 * size
        except TransientError as error:
            assert not is_life
            assert "_copy (refine_core/storage/store.py" in str(error)
        finally:
            feeder.kill()


def test_polling_is_no_life():
    with pytest.raises(TransientError, match="is in poll"), watching():
        poll(bool)
    with pytest.raises(TransientError), watching(), life.polling():
        digest(itertools.repeat(SimpleNamespace()))


def test_a_spin_in_one_call_is_no_life_as_in_a_wait_for_the_gpu():
    libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    with pytest.raises(TransientError), watching() as watchdog:
        release = lambda: until(lambda: watchdog.has_expired) and libc.pthread_spin_unlock(lock)  # noqa: E731
        threading.Thread(target=release, daemon=True).start()
        poll(partial(libc.pthread_spin_lock, lock), patience=0)
        time.sleep(10**6)


def test_a_wait_is_life_only_within_its_own_limit():
    with watching():
        assert call_all(60, [Call("slow", lambda: time.sleep(2 * LIMIT))])[0].error is None
    with pytest.raises(TransientError), watching(), life.own_limit(LIMIT):
        time.sleep(10**6)


def test_a_wait_that_an_earlier_run_left_behind_is_no_life():
    with life.own_limit(), pytest.raises(TransientError), watching():
        time.sleep(20 * LIMIT)


def test_a_server_may_take_long_to_load_and_to_reply(server, monkeypatch):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "600")
    server.get_faults = [fault(503)] * 5  # With the pauses between them, three seconds.
    server.script = lambda _: time.sleep(2 * LIMIT) or reply("late")
    generator = EndpointGenerator(Endpoint(url=server.url, model="m"))
    with watching():
        [completion] = generator.generate([[{"role": "user", "content": "?"}]], Sampling(1))
    assert completion.text == "late"


def test_a_program_keeps_its_own_handlers_and_timers():
    timers = (signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        for timer in timers:
            signal.setitimer(timer, 10**6)
        with watching():
            assert all(signal.getitimer(timer)[0] > 10**5 for timer in timers)
        assert all(signal.getitimer(timer)[0] > 10**5 for timer in timers)
    finally:
        for timer in timers:
            signal.setitimer(timer, 0)
    assert {number: signal.getsignal(number) for number in before} == before


def test_a_hang_in_a_programs_thread_ends_only_that_call():
    body = (
        "import time\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "from refine_core.runs.launch import watchdog\nwatchdog._ENDING_SECONDS = 0.2\n"
        "def work():\n    with watchdog.watching() as dog:\n"
        "        while not dog.has_expired: time.sleep(0.1)\n"
        "        time.sleep(2)\n        while True: time.sleep(0.1)\n"
        "print(repr(ThreadPoolExecutor().submit(work).exception()))"
    )
    done = subprocess.run([sys.executable, "-c", body], capture_output=True, text=True, check=True)
    assert re.match(r"TransientError\(.The run stood still", done.stdout)


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """All responses take twice the limit, and each one a fraction of its share."""
    monkeypatch.setenv("REFINE_STALL_SECONDS", "2")
    (file := tmp_path / "slow.py").write_text(
        "import time\n"
        "def has_all_three(completions, prompts, **_):\n"
        "    time.sleep(len(completions) / 300)\n"
        "    return [prompts.count(each) == 3 for each in prompts]\n"
        "def count(completions, **_):\n"
        "    time.sleep(len(completions) / 300)\n"
        "    return [len(completions)] * len(completions)\n"
    )
    return file, [Response(n, f"{n % 400}?", "1", "1") for n in range(1200)]


def test_a_slow_scorer_gets_whole_problems_a_few_at_a_time(slow):
    file, responses = slow
    with watching():
        rows = score(responses, f"{file}:has_all_three", "strict")
    assert [row.correct for row in rows] == [True] * 1200


def test_a_slow_metric_gets_all_responses_and_time_for_them(slow):
    file, responses = slow
    rows = score(responses, "exact", "strict")
    with watching():
        add_metrics(rows, [f"{file}:count"])
    assert {row.metrics["count"] for row in rows} == {1200}
    with pytest.raises(TransientError, match="is in asleep"), watching():
        add_metrics(rows[:10], [f"{ROOT / HANGS}:asleep"])


def test_so_does_a_slow_reward_in_the_audit(slow):
    file, _ = slow
    reward = StageReward(job_of("grpo", grpo={"rewards": [f"{file}:count"]}), "grpo")
    answered = [(each, Response.to(each, "1")) for each in problems(1200)]
    importlib.import_module("transformers.trainer_callback")  # As a rank has.
    with watching():
        parts = reward.score(reward.open(), answered, lambda _: [1], [{}] * 1200)
    assert parts == [{"count": 1200}] * 1200


def test_each_call_of_a_task_is_life(tmp_path):
    (file := tmp_path / "task.py").write_text(
        "import time\nfrom refine_core.methods.refiner.tasks.math import Math\n"
        "class Slow(Math):\n    def show(self, question): time.sleep(0.1); return question\n"
    )
    verifier = Verifier(f"{file}:Slow")
    with watching():
        assert {verifier.show("?") for _ in range(20 * LIMIT)} == {"?"}


def test_a_file_of_a_config_map_has_the_users_name(tmp_path):
    (folder := tmp_path / "..2027_01_02_18_12_58.547583442").mkdir()
    (folder / "mine.py").write_text(
        "import time\ndef hang(**_): time.sleep(10**6)\ndef fail(**_): 1 / 0\n"
    )
    (file := tmp_path / "mine.py").symlink_to(folder / "mine.py")
    for name, line in (("hang", 2), ("fail", 3)):
        with pytest.raises(RefineError, match=re.escape(f"({file}, line {line})")), watching():
            UserFunction(f"{file}:{name}", "scorer")({"completions": [""]})


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("REFINE_STALL_SECONDS", "0")
    with pytest.raises(InputError, match="REFINE_STALL_SECONDS is '0'"), watching():
        pass


def stalled(folder, setting, monkeypatch):
    """Return the log of a run that is ended, and its error."""
    monkeypatch.setenv("REFINE_STALL_SECONDS", "6")
    job = ["jobs/smoke/grpo.yaml", "--output", folder / "run", *sets(setting)]
    return refine("run", *job, code=175).stderr.split("\nError: ")


def test_a_reward_that_loops_ends_the_run_with_its_stack(tmp_path, monkeypatch):
    log, cause = stalled(tmp_path, f"grpo.rewards={HANGS}:spinning", monkeypatch)
    place = f"rank 0 is in spin ({ROOT / HANGS}, line "
    assert cause.startswith(f"The run stood still for 6 s in the stage grpo: {place}")
    assert "REFINE_STALL_SECONDS, or the chart's stallSeconds" in cause
    assert "in spinning" in log.partition("The stack of rank 0:")[2]


def test_a_hang_in_the_check_of_the_model_is_no_mere_warning(tmp_path, monkeypatch):
    (file := tmp_path / "größe.py").write_text(
        "import sys, time\nif 'model_process' in sys.argv[0]: time.sleep(10**6)\n"
        "def one():\n    'Give 1.'\n    return 1\n"
    )
    _, cause = stalled(tmp_path, f"grpo.tools={file}:one", monkeypatch)
    assert f"before its first stage: the model's check is in <module> ({file}, line 2)" in cause
