"""Choosing each side's learning rate, and timing the pairs."""

from dataclasses import asdict
from statistics import median
from typing import Any

from eval.benchmarks.speed.processes import run_process
from eval.benchmarks.speed.time_to_reward.task import Task

_SEARCH_SEED = 0
"""No timed pair has this one."""
Run = dict[str, Any]


def run_side(order: dict[str, Any], tuned: bool) -> Run:
    return run_process("eval.benchmarks.speed.time_to_reward.side", order, tuned)


def search(task: Task, order: dict[str, Any]) -> list[Run]:
    """Try each rate, for no more steps than the best so far took. Nothing is timed."""
    tried: list[Run] = []
    for rate in task.rates:
        last_step = best["steps"] if (best := best_of(tried)) else task.step_cap
        print(f"{order['side']}, search at {rate:g}, up to step {last_step}", flush=True)
        own = {"task": asdict(task), "seed": _SEARCH_SEED, "last_step": last_step}
        own["settings"] = order["settings"] | {"learning_rate": rate}
        run = run_side(order | own, True)
        tried.append({"learning_rate": rate} | {k: v for k, v in run.items() if k != "seconds"})
    return tried


def best_of(tried: list[Run]) -> Run | None:
    """The one with the fewest steps to the target, and then the highest accuracy."""
    reached = [run for run in tried if run["reached"]]
    return min(reached, key=lambda run: (run["steps"], -run["accuracies"][-1]), default=None)


def compare(
    task: Task, order: dict[str, Any], settings: dict[str, Any], rounds: int, tuned: int
) -> dict[str, Any]:
    """A side whose `settings` have a learning rate makes no search."""
    sides = {x: _choose(task, order | {"side": x, "settings": settings[x]}) for x in settings}
    runs: dict[str, list[Run]] = {"ours": [], "trl": [], "trl, tuned": []}
    missed = [f"{x}, in the search" for x in sides if sides[x]["learning_rate"] is None]
    for done in range(0 if missed else rounds):
        seed = _SEARCH_SEED + 1 + done
        turns = [("ours", "ours", True), ("trl", "trl", False)]
        turns += [("trl, tuned", "trl", True)] if done < tuned else []
        for title, side, is_tuned in turns:
            print(name := f"{title}, seed {seed}", flush=True)
            own = {"side": side, "task": asdict(task), "seed": seed, "last_step": task.step_cap}
            own["settings"] = settings[side] | {"learning_rate": sides[side]["learning_rate"]}
            runs[title].append(run := {"seed": seed} | run_side(order | own, is_tuned))
            if not run["reached"]:
                print(f"It missed {task.target} within {task.step_cap} steps.", flush=True)
                missed.append(name)
    result = {"baseline": "trl", "target": task.target, "step_cap": task.step_cap, "missed": missed}
    result |= speedups(runs["ours"], runs["trl"])
    if own_runs := runs["trl, tuned"]:
        result["tuned"] = speedups(runs["ours"], own_runs) | {"runs": own_runs}
    return result | {side: sides[side] | {"runs": runs[side]} for side in sides}


def speedups(ours: list[Run], theirs: list[Run]) -> dict[str, Any]:
    """Each pair's, and their median. There is none where a side missed the target."""
    each = [
        round(b["seconds"] / a["seconds"], 3) if a["reached"] and b["reached"] else None
        for a, b in zip(ours, theirs, strict=False)
    ]
    is_whole = bool(each) and None not in each
    return {"speedup": round(median(filter(None, each)), 3) if is_whole else None, "speedups": each}


def _choose(task: Task, order: dict[str, Any]) -> dict[str, Any]:
    if "learning_rate" in order["settings"]:
        return {"learning_rate": order["settings"]["learning_rate"], "search": None}
    best = best_of(tried := search(task, order))
    return {"learning_rate": best["learning_rate"] if best else None, "search": tried}
