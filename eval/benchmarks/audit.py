"""The time and memory of `refine audit --responses` on 10,000 and on 100,000 responses.

    python -m eval.benchmarks.audit [--responses FILE] [--samples 10]

The responses are generated six-block traces of about 2,000 characters, or else those of a file,
repeated under new ids. Memory is the peak sum over the command and its grader's processes.
"""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import typer

from refine_core.config.job import Source
from refine_core.data.sources import load_responses
from refine_core.grading.trace import render
from refine_core.storage.files import write_jsonl

SIZES = (10_000, 100_000)


def generated(samples: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for number in count():
        a, b, chance = rng.randrange(10, 10_000), rng.randrange(10, 1000), rng.random()
        question = f"Depot {number} ships {a} crates of {b} parts. How many parts is that?"
        for _ in range(samples):
            answer = a * b + (rng.random() > chance) * rng.randrange(1, 50)
            steps = (f"By <plan>, {n} crates hold {n} × {b} = {n * b} parts." for n in range(2, 40))
            blocks = {
                "understanding": "We need the number of parts in all crates.",
                "facts": f"- {a} crates\n- {b} parts in each",
                "plan": "1. Multiply.",
                "think": "\n".join(steps),
                "final_answer": f"\\boxed{{{answer}}}",
                "self_assessment": f"It is long.\nConfidence: {round(10 * chance)}/10",
            }
            row = {"id": number, "question": question, "gold": a * b, "level": number % 20}
            yield row | {"response": render(blocks)}


def repeated(path: str) -> Iterator[dict[str, Any]]:
    responses = load_responses(Source(path=path))
    for number, r in enumerate(cycle(responses)):
        turn = number // len(responses)
        asked = {"id": f"{turn}/{r.id}", "question": f"{turn}. {r.question}", "gold": r.gold}
        yield asked | {"response": r.response, "reasoning": r.reasoning, "level": turn % 20}


def measure(file: Path, output: Path) -> tuple[float, int]:
    command = [sys.executable, "-m", "refine_core", "audit", "--group-by=level"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, "--responses", file, "--output", output], stdout=DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - started, peak


def main(responses: str | None = None, samples: int = 10) -> None:
    times = []
    for size in SIZES:
        with TemporaryDirectory() as name:
            file, output = Path(name, "responses.jsonl"), Path(name, "audit")
            write_jsonl(
                file, islice(repeated(responses) if responses else generated(samples), size)
            )
            seconds, peak = measure(file, output)
            page = (output / "report.html").stat().st_size
            print(
                f"{size} responses in {file.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, "
                f"{peak / 1e6:.0f} MB of memory, a page of {page / 1e6:.2f} MB"
            )
        times.append(seconds)
    print(f"ratio of times: {times[1] / times[0]:.1f}")


if __name__ == "__main__":
    typer.run(main)
