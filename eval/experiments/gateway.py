"""What a run's gateway answers, and how often wrongly, on its own kind of problem and on others.

    REFINE_DATA_DIR=DATA python -m eval.experiments.gateway runs/demo [--problems 500] [--seed 1]

The run must have been audited on `builtin:arithmetic`, as the demo is. DATA has svamp/SVAMP.json
and gsm8k/test.jsonl. An answer that cannot be scored counts as wrong.
"""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import openai
import typer

from refine_core.audit.report.tables import cell
from refine_core.audit.scored import score
from refine_core.audit.stats.intervals import share
from refine_core.cli.rows import print_rows
from refine_core.config.environment import API_KEY
from refine_core.config.job import Engine, Source
from refine_core.config.ranks import reserve_port
from refine_core.data.layouts.problems import read_problem
from refine_core.data.records import Problem, Response
from refine_core.data.sources import load_eval, load_responses, sample
from refine_core.storage.workspace import Workspace
from refine_core.telemetry.progress import Progress

README = Problem("readme", "Ann has 7 bags of 6 beads. How many beads in all?", "42")
_OTHERS = {"SVAMP": "svamp/SVAMP.json", "GSM8K": "gsm8k/test.jsonl"}
_NAME = "audited"
_CLIENTS = 64
_COLUMNS = ("Answered", "Unfamiliar", "Low confidence", "Error among answers", "Answered wrongly")

Reply = tuple[Response, dict[str, Any]]
"""What was said, and the choice's `refine`."""


def main(
    run: str,
    problems: Annotated[int, typer.Option(min=1, help="New ones of the audited kind.")] = 500,
    seed: Annotated[int, typer.Option(help="Of those problems.")] = 1,
    engine: Engine = "auto",
    others: Annotated[bool, typer.Option(help="Whether to ask SVAMP and GSM8K.")] = True,
) -> None:
    sets = {"New arithmetic": new_problems(run, problems, seed)}
    if others:
        if not (folder := os.environ.get("REFINE_DATA_DIR")):
            raise typer.BadParameter("Set REFINE_DATA_DIR, or give --no-others.")
        sets |= {name: _read(str(Path(folder) / file)) for name, file in _OTHERS.items()}
    with gateway(run, engine) as client:
        replies = {name: ask(client, own, name) for name, own in sets.items()}
        [(example, decision)] = ask(client, [README], None)
    rows = [[name, str(len(own)), *summary(own)] for name, own in replies.items()]
    print_rows([["Set", "Questions", *_COLUMNS], *rows])
    verdict = "declined" if decision["abstained"] else "wrong" if _wrong([example])[0] else "right"
    print(f"\n{README.question}\n{verdict}, {decision}\n{example.response}")


def new_problems(run: str, count: int, seed: int) -> list[Problem]:
    """Of the evaluation split, which shares no calculation with training's."""
    responses = load_responses(Source(path=str(Workspace.at(run).pull("audit/responses.jsonl"))))
    audited = {response.question.partition("\n")[0] for response in responses}
    drawn = _read("builtin:arithmetic", seed, count + len(audited))
    return sample([each for each in drawn if each.question not in audited], count, seed)


@contextmanager
def gateway(run: str, engine: Engine) -> Iterator[openai.OpenAI]:
    port, key = reserve_port(), secrets.token_hex()
    command = [sys.executable, "-m", "refine_core", "serve", run, "--abstain"]
    command += [f"--name={_NAME}", f"--port={port}", f"--engine={engine}"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, timeout=1800)
    with client, subprocess.Popen(command, env=os.environ | {API_KEY: key}) as server:
        try:
            while not _answers(client):
                if server.poll() is not None:
                    sys.exit(server.returncode)
                time.sleep(0.5)
            yield client
        finally:
            server.terminate()


def ask(client: openai.OpenAI, problems: Sequence[Problem], title: str | None) -> list[Reply]:
    def one(problem: Problem) -> Reply:
        messages: Any = problem.prompt
        choice: Any = client.chat.completions.create(model=_NAME, messages=messages).choices[0]
        reasoning, truncated = getattr(choice.message, "reasoning", None), choice.finish_reason
        said = {"reasoning": reasoning, "truncated": truncated == "length"}
        progress.advance()
        return Response.to(problem, choice.message.content, **said), choice.refine

    with ThreadPool(_CLIENTS) as threads, Progress(title, len(problems)) as progress:
        return threads.map(one, problems, chunksize=1)


def summary(replies: Sequence[Reply]) -> list[str]:
    reasons = [decision["reason"] for _, decision in replies]
    wrong = _wrong([response for response, decision in replies if not decision["abstained"]])
    shares = [
        [x == reason for x in reasons] for reason in (None, "unfamiliar_question", "low_confidence")
    ]
    return [*map(_share, [*shares, wrong, wrong + [False] * (len(replies) - len(wrong))])]


def _read(path: str, seed: int = 0, limit: int | None = None) -> list[Problem]:
    return load_eval([Source(path=path)], read_problem, seed, limit)


def _answers(client: openai.OpenAI) -> bool:
    try:
        return bool(client.with_options(max_retries=0).models.list().data)
    except openai.APIConnectionError:
        return False


def _wrong(responses: Sequence[Response]) -> list[bool]:
    return [row.grade.verdict != "correct" for row in score(responses, "auto", "strict")]


def _share(flags: Sequence[bool]) -> str:
    if not flags:
        return "no answers"
    return cell(share(np.array(flags, dtype=float), np.arange(len(flags))).metric)


if __name__ == "__main__":
    typer.run(main)
