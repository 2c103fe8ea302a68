"""Timing the pairs, and comparing what their sides have learnt."""

from dataclasses import asdict
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

from eval.benchmarks.speed.processes import run_process
from eval.benchmarks.speed.slow_tools.task import Task

_FIRST_SEED = 1
"""The learning rate was chosen on others."""
_COLUMNS = ("seconds", "reward_before", "reward_after")


def run_side(order: dict[str, Any]) -> dict[str, Any]:
    return run_process("eval.benchmarks.speed.slow_tools.side", order, tuned=True)


def compare(task: Task, precision: str, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    """Both sides take the `settings`, but for `max_staleness`."""
    sides = {
        "asynchronous": {"max_staleness": task.max_staleness} | settings,
        "synchronous": {key: value for key, value in settings.items() if key != "max_staleness"},
    }
    order = {"task": asdict(task), "precision": precision}
    pairs: list[dict[str, Any]] = []
    with TemporaryDirectory() as folder:
        first = {"side": "sft", "model": "tiny:causal", "settings": {}, "folder": folder}
        order["model"] = run_side(order | first)["model"]
        print(f"{'':12}", *(f"{name:>13}" for name in _COLUMNS))
        for seed in range(_FIRST_SEED, _FIRST_SEED + rounds):
            runs = {}
            for side, own in sides.items():
                runs[side] = run = run_side(order | {"side": side, "settings": own, "seed": seed})
                print(f"{side:12}", *(f"{run[name]:13.3f}" for name in _COLUMNS), flush=True)
            pairs.append({"seed": seed, **_figures(**runs), **runs})
    delay = {
        "median": task.delay_median,
        "sigma": task.delay_sigma,
        "p99": round(task.delay_p99, 3),
    }
    return {
        "baseline": "synchronous",
        "speedup": round(median(pair["speedup"] for pair in pairs), 3),
        "reward_difference": round(fmean(pair["reward_difference"] for pair in pairs), 3),
        "idle_share": round(median(pair["idle_share"] for pair in pairs), 3),
        "max_staleness": sides["asynchronous"]["max_staleness"],
        "delay": delay,
        "pairs": pairs,
    }


def _figures(asynchronous: dict[str, Any], synchronous: dict[str, Any]) -> dict[str, float]:
    return {
        "speedup": synchronous["seconds"] / asynchronous["seconds"],
        "reward_difference": asynchronous["reward_after"] - synchronous["reward_after"],
        "idle_share": synchronous["idle_time"] / synchronous["seconds"],
    }
