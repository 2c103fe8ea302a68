"""Run our training step and stock TRL's in turns, each in a new process, and compare them.

Both get the same model, prompts, lengths and precision. TRL runs once as it is, and once with the
allocator settings that our launcher makes. The last line is JSON, with the first case's `speedup`
and `memory_ratio` against TRL as it is: the medians over the rounds.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from statistics import median
from typing import Annotated, Any

import typer
import yaml

from eval.benchmarks.speed.cases import CASES, Case, exchanges
from refine_core.config.job import Precision
from refine_core.errors import InputError, RefineError
from refine_core.generation.loading import load_chat
from refine_core.models.loading import ModelSpec
from refine_core.runs.launch.workers import ALLOCATOR

_PHASES = ("sample", "update", "optimiser")
_SAME_WORK = 0.98
"""In SFT, the sides may differ on whether the line end after an answer is trained."""
Pairs = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A trainer's setting.")]


def run_side(order: dict[str, Any], tuned: bool) -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR}
    environment |= ALLOCATOR if tuned else {}
    # With several GPUs in sight, TRL would multiply its batch by them.
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    done = subprocess.run(
        [sys.executable, "-m", "eval.benchmarks.speed.sides"],
        input=json.dumps(order),
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RefineError(f"{done.stderr}\nThe side {order['side']} ended with {done.returncode}.")
    found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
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


def _case(name: str, new_tokens: int | None) -> Case:
    if name not in CASES:
        raise InputError(f"There is no case {name}. Choose from all, {', '.join(CASES)}.")
    return replace(CASES[name], new_tokens=new_tokens) if new_tokens else CASES[name]


def _settings(pairs: list[str] | None) -> dict[str, Any]:
    return {key: yaml.safe_load(text) for key, _, text in (p.partition("=") for p in pairs or ())}


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"all, {', '.join(CASES)}")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    data: Annotated[str | None, typer.Option(help="Rows, in place of built-in ones.")] = None,
    precision: Precision = "auto",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    tuned_rounds: Annotated[int, typer.Option(min=0, help="Those with tuned TRL as well.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="In each process.")] = 1,
    new_tokens: Annotated[int | None, typer.Option(min=2, help="In place of the case's.")] = None,
    ours: Pairs = None,
    trl: Pairs = None,
) -> None:
    names = [*CASES] if cases == ["all"] else cases or ["standard"]
    settings, results = {"ours": _settings(ours), "trl": _settings(trl)}, {}
    try:
        chosen = {name: _case(name, new_tokens) for name in names}
        spec = ModelSpec(model, precision=precision)
        tokenizer, used = load_chat(spec).tokenizer, "bf16" if spec.bf16 else "fp32"
        for name, case in chosen.items():
            order: dict[str, Any] = {"model": model, "precision": used, "steps": steps}
            order |= {"case": asdict(case), "exchanges": exchanges(case, tokenizer, data)}
            print(f"{name}, in {used}: {case}")
            results[name] = compare(order, settings, rounds, tuned_rounds)
    except RefineError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    print(json.dumps({**results[names[0]], "precision": used, "cases": results}))


if __name__ == "__main__":
    typer.run(main)
