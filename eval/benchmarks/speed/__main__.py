"""Run our training step and stock TRL's in turns, each in a new process, and compare them.

Both get the same model, prompts, lengths and precision. TRL runs once as it is, and once with the
allocator settings that our launcher makes. The last line is JSON, with the first case's `speedup`
and `memory_ratio` against TRL as it is: the medians over the rounds.
"""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer
import yaml

from eval.benchmarks.speed.cases import CASES, Case, exchanges
from eval.benchmarks.speed.steps import compare
from refine_core.config.job import Precision
from refine_core.errors import InputError, RefineError
from refine_core.generation.loading import load_chat
from refine_core.models.loading import ModelSpec

Pairs = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A trainer's setting.")]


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
