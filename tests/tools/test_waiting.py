"""A turn that waits for a tool holds nobody up. In each test, a wait would last until its limit."""

import threading
from collections import Counter

import pytest
import torch

from refine_core.training.backends.native import Native
from refine_core.user_code.functions import load_named
from tests.helpers import lines
from tests.tools.players import GAMES, train, without_times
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
