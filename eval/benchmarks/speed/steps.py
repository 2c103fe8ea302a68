"""Comparing our training step with stock TRL's, on the same prompts, lengths and precision."""

from statistics import median
from typing import Any

from eval.benchmarks.speed.processes import run_process
from refine_core.errors import RefineError

_PHASES = ("sample", "update", "optimiser")
_SAME_WORK = 0.98
"""In SFT, the sides may differ on whether the line end after an answer is trained."""


def run_side(order: dict[str, Any], tuned: bool) -> dict[str, Any]:
    found = run_process("eval.benchmarks.speed.sides", order, tuned)
    return found | {"seconds": sum(found["phases"].values())}


def compare(order: dict[str, Any], settings: dict[str, Any], rounds: int, tuned: int) -> Any:
    other = "padded" if order["case"]["method"] == "ppo" else "trl"
    print(f"{'':12}", *(f"{x:>9}" for x in (*_PHASES, "seconds", "GB", "tokens", "of limit")))
    found: dict[str, list[Any]] = {}
    for done in range(rounds):
        turns = [("ours", "ours", True), (other, other, other == "padded")]
        turns += [("trl, tuned", "trl", True)] if other == "trl" and done < tuned else []
        for title, side, is_tuned in turns:
            own = settings["trl" if side == "trl" else "ours"]
            run = run_side(order | {"side": side, "settings": own}, is_tuned)
            found.setdefault(title, []).append(run)
            cells = [*(run["phases"].get(phase, 0) for phase in _PHASES), run["seconds"], run["gb"]]
            # One measured rate serves all rows, or its noise would reorder them.
            share = run["operations"] / found["ours"][0]["rate"] / run["seconds"]
            row = [*(f"{x:9.2f}" for x in cells), f"{run['tokens']:9}", f"{share:9.0%}"]
            print(f"{title:12}", *row, flush=True)
    ours = found["ours"]
    tokens = {title: runs[0]["tokens"] for title, runs in found.items()}
    if not order["case"]["ends"] and min(tokens.values()) < _SAME_WORK * max(tokens.values()):
        raise RefineError(f"The sides trained on unequal tokens: {tokens}. Check --ours and --trl.")
    result = {"baseline": other, "device": ours[0]["device"], "tokens": tokens}
    per_token = order["case"]["ends"]
    result |= ratios(ours, found[other], per_token)
    if "trl, tuned" in found:
        result["tuned"] = ratios(ours, found["trl, tuned"], per_token)
    return result


def ratios(ours: list[Any], theirs: list[Any], per_token: bool = False) -> dict[str, float]:
    """The medians over the pairs. `per_token` is for sides that draw different answers."""

    def cost(run: Any) -> float:
        return float(run["seconds"] / (run["tokens"] if per_token else 1))

    pairs = [*zip(ours, theirs, strict=False)]
    return {
        "speedup": round(median(cost(b) / cost(a) for a, b in pairs), 3),
        "memory_ratio": round(median(a["gb"] / b["gb"] for a, b in pairs), 3),
    }
