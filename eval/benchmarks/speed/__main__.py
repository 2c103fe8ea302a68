"""Run our side and a baseline in turns, each in a new process, and compare them.

Both get the same model, prompts, lengths and precision. TRL runs once as it is, and once with the
allocator settings that our launcher makes. The last line is JSON, with the first case's `speedup`
against the baseline as it is: the median over the rounds.

Most cases time a step. `time-to-reward` trains both sides up to a held-out accuracy, and first
searches for the learning rate of each side that is given none. `slow-tools` sets asynchronous GRPO
against our synchronous mode, on a tiny model of its own. These two have their own data and lengths.
"""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer
import yaml

from eval.benchmarks.speed.cases import CASES, exchanges
from eval.benchmarks.speed.slow_tools import compare as slow_tools
from eval.benchmarks.speed.slow_tools.task import Task as ToolTask
from eval.benchmarks.speed.steps import compare
from eval.benchmarks.speed.time_to_reward import compare as time_to_reward
from eval.benchmarks.speed.time_to_reward.task import Task as RewardTask
from refine_core.config.job import Precision
from refine_core.errors import InputError, RefineError
from refine_core.generation.loading import load_chat
from refine_core.models.loading import ModelSpec

NAMES = (*CASES, "time-to-reward", "slow-tools")
Pairs = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A trainer's setting.")]


def _names(cases: list[str] | None) -> list[str]:
    names = [*NAMES] if cases == ["all"] else cases or ["standard"]
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"There is no case {unknown[0]}. Choose from all, {', '.join(NAMES)}.")
    return [*dict.fromkeys(names)]


def _settings(pairs: list[str] | None) -> dict[str, Any]:
    return {key: _value(text) for key, _, text in (pair.partition("=") for pair in pairs or ())}


def _value(text: str) -> Any:
    """YAML alone would take 2e-5 for text."""
    with suppress(ValueError):
        return json.loads(text)
    return yaml.safe_load(text)


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"all, {', '.join(NAMES)}")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    data: Annotated[str | None, typer.Option(help="Rows, in place of built-in ones.")] = None,
    precision: Precision = "auto",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    tuned_rounds: Annotated[int, typer.Option(min=0, help="Those with tuned TRL as well.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="In each process that times a step.")] = 1,
    new_tokens: Annotated[int | None, typer.Option(min=2, help="In place of the case's.")] = None,
    step_cap: Annotated[
        int, typer.Option(min=RewardTask.check_every, help="Of time-to-reward.")
    ] = RewardTask.step_cap,
    tool_delay: Annotated[
        float, typer.Option(min=0, help="The median seconds of a call in slow-tools.")
    ] = ToolTask.delay_median,
    ours: Pairs = None,
    trl: Pairs = None,
) -> None:
    settings = {"ours": _settings(ours), "trl": _settings(trl)}

    def run(name: str) -> dict[str, Any]:
        if name == "slow-tools":
            used = "fp32" if precision == "auto" else precision
            print(f"{name}, in {used}: {(tools := ToolTask(delay_median=tool_delay))}")
            return {"precision": used} | slow_tools.compare(tools, used, settings["ours"], rounds)
        spec = ModelSpec(model, precision=precision)
        tokenizer, used = load_chat(spec).tokenizer, "bf16" if spec.bf16 else "fp32"
        order: dict[str, Any] = {"model": model, "precision": used}
        if name == "time-to-reward":
            print(f"{name}, in {used}: {(task := RewardTask(step_cap=step_cap))}")
            found = time_to_reward.compare(task, order, settings, rounds, tuned_rounds)
        else:
            case = replace(CASES[name], new_tokens=new_tokens) if new_tokens else CASES[name]
            order |= {"case": asdict(case), "exchanges": exchanges(case, tokenizer, data)}
            print(f"{name}, in {used}: {case}")
            found = compare(order | {"steps": steps}, settings, rounds, tuned_rounds)
        return {"precision": used} | found

    try:
        results = {name: run(name) for name in _names(cases)}
    except RefineError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    print(json.dumps({**next(iter(results.values())), "cases": results}))


if __name__ == "__main__":
    typer.run(main)
