"""The benchmark's case `slow-tools`. How long a side takes is not tested."""

import asyncio
import json
import random
from collections import Counter
from statistics import quantiles
from types import SimpleNamespace

import pytest

from eval.benchmarks.speed import __main__ as bench
from eval.benchmarks.speed.slow_tools import compare, side, task
from eval.benchmarks.speed.slow_tools.task import Rooms, Task, demonstrations


def played(row, doors):
    async def calls():
        return [await rooms.go(door) for door in doors]

    (rooms := Rooms()).reset(**row)
    return asyncio.run(calls()), rooms.get_reward()


def test_the_reward_is_the_share_of_right_doors():
    assert played({"route": "BQ"}, ["B4", "Qo"]) == (["Q" * 16, "out"], 1)
    others = (["B4"], ["B5", "Qo"], ["B4", "Ko"], ["B5", "Qp", "Qo"], [])
    assert [played({"route": "BQ"}, doors)[1] for doors in others] == [0.5, 0.5, 0.5, 0, 0]


def test_neither_training_shows_a_held_out_route_and_sft_favours_no_door():
    def routes(problems):
        return {problem.columns["route"] for problem in problems}

    shown = [
        [call["function"]["arguments"]["door"] for x in turns for call in x.get("tool_calls", ())]
        for turns in (each.messages for each in demonstrations())
    ]
    assert {a[0] + b[0] for a, b in shown} == routes(Task().training_problems())
    assert not routes(Task().training_problems()) & routes(Task().held_out_problems())
    counts = Counter(door for doors in shown for door in doors)
    assert (len(counts), len(set(counts.values()))) == (8 * 4, 1)


def test_only_training_has_delays_and_they_are_as_stated(monkeypatch):
    slept, own = [], Task()

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(task, "asyncio", SimpleNamespace(sleep=sleep))
    played(own.held_out_problems()[0].columns, ["A1"])
    assert not slept
    random.seed(0)
    played(own.training_problems()[0].columns, ["A1"] * 20_000)
    cuts = quantiles(slept, n=100)
    assert (cuts[49], cuts[98]) == pytest.approx((own.delay_median, own.delay_p99), rel=0.1)


def test_the_sides_of_a_pair_differ_only_in_their_staleness(monkeypatch, capsys):
    orders = []

    def scripted(order):
        if order["side"] == "sft":
            return {"model": "taught"}
        orders.append(order)
        is_stale, seed = "max_staleness" in order["settings"], order["seed"]
        seconds, after = ({1: 2, 2: 12, 3: 4}[seed], 0.8 - seed / 10) if is_stale else (12, 0.8)
        return {"seconds": seconds, "idle_time": 9, "reward_before": 0, "reward_after": after}

    monkeypatch.setattr(compare, "run_side", scripted)
    bench.main(["slow-tools"], tool_delay=0.3, ours=["beta=0.1"])
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (found["speedup"], found["reward_difference"], found["idle_share"]) == (3, -0.2, 0.75)
    for stale, fresh in zip(orders[::2], orders[1::2], strict=True):
        assert (fresh["settings"], fresh["task"]["delay_median"]) == ({"beta": 0.1}, 0.3)
        assert stale == fresh | {"side": "asynchronous", "settings": stale["settings"]}
        assert stale["settings"] == {"beta": 0.1, "max_staleness": 4}


def test_both_modes_train_after_sft_and_pass_on_what_they_log(tmp_path):
    small = {"sft_steps": 1, "steps": 2, "prompts": 1, "samples": 2, "held_out": 2}
    order = {"task": small, "precision": "fp32", "model": "tiny:causal", "settings": {}}
    order |= side.measure(order | {"side": "sft", "folder": str(tmp_path)})
    order["settings"] = {"require_signal": False, "max_completion_length": 4}
    fresh = side.measure(order | {"side": "synchronous", "seed": 1})
    order["settings"] |= {"max_staleness": 1}
    stale = side.measure(order | {"side": "asynchronous", "seed": 1})
    assert fresh["training_rewards"] == stale["training_rewards"] == [0, 0]
    assert "idle_time" in fresh
    assert stale.keys() - fresh.keys() == {"staleness/mean", "staleness/max"}
