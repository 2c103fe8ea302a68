"""A turn that waits for a tool holds nobody up. In each test, a wait would last until its limit."""

import asyncio
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from refine_core import StoppedError
from refine_core.models.fast.threads import release_thread_pool
from refine_core.rollouts.queue import RolloutQueue
from refine_core.telemetry import life, meter
from refine_core.training.backends.native import Native
from refine_core.user_code.functions import load_named
from tests.helpers import lines
from tests.tools.players import GAMES, train, without_times
from tests.training.test_resume import steps_in
from tests.training.tools import weights


@pytest.fixture
def straggler(monkeypatch):
    monkeypatch.setattr(kind := load_named(f"{GAMES}:Straggler", "environment"), "calls", [])
    return kind


def logged(folder):
    return lines(folder / "grpo/metrics.jsonl")


def test_other_episodes_take_their_next_turns_while_one_waits(caller, tmp_path, straggler):
    straggler._release = lambda: max(Counter(map(id, straggler.calls)).values()) > 1
    train("grpo", tmp_path, caller, environment="Straggler", max_steps=1, tool_timeout=20)
    [line] = logged(tmp_path)
    assert line["tools/failure_frequency"] == 0
    assert 0 < line["idle_time"] < line["step_time"]


def test_a_synchronous_run_does_not_depend_on_how_long_its_tools_take(caller, tmp_path):
    for name in "ab":
        train("grpo", tmp_path / name, caller, {"precision": "bf16"}, "Uneven")
    assert without_times(logged(tmp_path / "a")) == without_times(logged(tmp_path / "b"))
    assert all(line["grad_norm"] for line in logged(tmp_path / "a"))
    assert torch.equal(weights(tmp_path / "a/grpo"), weights(tmp_path / "b/grpo"))


def test_later_batches_are_sampled_while_one_waits_but_no_more_than_allowed(
    caller, tmp_path, straggler, monkeypatch
):
    step, seen = Native.step, []

    def stepping(self):
        seen.append(len({*map(id, straggler.calls)}))
        return step(self)

    monkeypatch.setattr(Native, "step", stepping)
    straggler._release = lambda: len({*map(id, straggler.calls)}) > 2 * 8
    how = {"max_steps": 5, "max_staleness": 2, "tool_timeout": 20}
    train("grpo", tmp_path, caller, environment="Straggler", **how)
    assert 2 * 8 < seen[0] <= 3 * 8
    assert logged(tmp_path)[0]["tools/failure_frequency"] == 0
    assert [line["staleness/max"] for line in logged(tmp_path)][:3] == [0, 1, 2]
    assert max(line["staleness/max"] for line in logged(tmp_path)) == 2


def test_environments_are_reset_on_the_main_thread_during_the_update(caller, tmp_path, monkeypatch):
    kind, step = load_named(f"{GAMES}:Counter", "environment"), Native.step
    threads, reset, third = [], kind.reset, threading.Event()

    def resetting(self, **row):
        threads.append(threading.current_thread())
        if len(threads) == 3 * 8:
            third.set()
        return reset(self, **row)

    def stepping(self):
        assert third.wait(60)
        return step(self)

    monkeypatch.setattr(kind, "reset", resetting)
    monkeypatch.setattr(Native, "step", stepping)
    train("grpo", tmp_path, caller, max_steps=3, max_staleness=1)
    assert threads == [threading.main_thread()] * 3 * 8


@pytest.mark.parametrize("method", ["reset", "get_reward"])
def test_an_environments_own_waits_overlap_across_batches(caller, tmp_path, monkeypatch, method):
    kind, begun = load_named(f"{GAMES}:Counter", "environment"), []
    plain = getattr(kind, method)

    async def meeting(self, **row):
        begun.append(self)
        while len(begun) <= 8:
            await asyncio.sleep(0.001)
        return plain(self, **row)

    monkeypatch.setattr(kind, method, meeting)
    train("grpo", tmp_path, caller, max_staleness=1, tool_timeout=20)
    assert [line["tools/fault_ratio"] for line in logged(tmp_path)] == [0, 0]


def test_sigterm_during_an_update_stops_only_where_a_run_can_resume(caller, tmp_path, monkeypatch):
    how = {"max_steps": 6, "max_staleness": 2, "num_iterations": 2, "eval_steps": 3, "eval_size": 1}
    how["job"], step, steps = {"checkpoint": {"every_steps": 99}}, Native.step, []
    tend = RolloutQueue._tend

    def stepping(self):
        steps.append(self)
        return step(self)

    def tending(self, batches):
        if len(steps) >= 2 and meter._is_held:
            signal.raise_signal(signal.SIGTERM)
        return tend(self, batches)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(Native, "step", stepping)
        patch.setattr(RolloutQueue, "_tend", tending)
        train("grpo", tmp_path, caller, environment="Uneven", **how)
    assert steps_in(tmp_path / "grpo") == [len(steps)]
    assert len(steps) in (2, 4)
    train("grpo", tmp_path, caller, environment="Uneven", **how)
    assert [line["step"] for line in logged(tmp_path)] == [*range(1, 7)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="The pool only matters on a CPU.")
def test_the_main_threads_workers_are_gone_during_the_update(caller, tmp_path, monkeypatch):
    def native_threads():
        return {*Path("/proc/self/task").iterdir()}

    meanwhile, step, workers, left = RolloutQueue.meanwhile, Native.step, set(), []

    def starting(self, update):
        release_thread_pool()
        before = native_threads()
        torch.ones(2**20).sum()
        workers.update(native_threads() - before)
        return meanwhile(self, update)

    def stepping(self):
        left.append(workers & native_threads())
        return step(self)

    monkeypatch.setattr(RolloutQueue, "meanwhile", starting)
    monkeypatch.setattr(Native, "step", stepping)
    count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        train("grpo", tmp_path, caller, None, "Uneven", max_steps=1, max_staleness=1)
    finally:
        torch.set_num_threads(count)
    assert workers and left == [set()]


def test_the_watchdog_sees_the_work_of_the_updates_thread():
    monitor, seen = life.Monitor(), []

    def update():
        with life.followed():
            monitor.has_advanced()
            until = time.thread_time() + 0.1 * life.tick_seconds()
            while time.thread_time() < until:
                pass
            with patch.object(life, "_is_own_work", bool):  # A test's code counts as the user's.
                seen.extend([monitor.has_advanced(), monitor.has_advanced()])

    (thread := threading.Thread(target=update)).start()
    thread.join()
    assert seen == [True, False]
