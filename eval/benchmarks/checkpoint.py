"""How long training waits for a checkpoint that goes to S3, against a plain local save.

    python -m eval.benchmarks.checkpoint s3://BUCKET/PATH [--model M] [--rounds 5]

One full fine-tuning run takes both kinds in turns, on one disk, each with no upload under way.
"""

import json
import os
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer

from refine_core.context import Context
from refine_core.data.layouts.problems import read_conversation
from refine_core.data.sources import load_splits
from refine_core.errors import RefineError
from refine_core.models.loading import ModelSpec
from refine_core.runs.jobs.loading import parse_job
from refine_core.stages.sft import train_sft
from refine_core.storage.files import remove
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.manager import CheckpointManager
from refine_core.training.setup import Setup

_STEPS_IN_A_ROUND = 3


class TimedManager(CheckpointManager):
    """A round is a plain save and a step, then our checkpoint and two steps beside its upload."""

    seconds: dict[str, list[float]] = defaultdict(list)  # noqa: RUF012
    _began = 0.0

    def __init__(self, setup: Setup, stride: int) -> None:
        super().__init__(setup, stride)
        self._backend: Any = setup.backend
        self._plain = setup.drafts / "plain"

    def save_if_due(self, step: int) -> None:
        ours, phase = partial(super().save_if_due, step), step % _STEPS_IN_A_ROUND
        if step > 2 and phase != 2:
            name = "step_alone" if phase == 0 else "step_beside_upload"
            self.seconds[name].append(time.perf_counter() - self._began)
        if phase == 2:
            self._time("plain_save", self._save_plainly)
            remove(self._plain)
        self._time("checkpoint", ours) if phase == 0 and step else ours()
        self._began = time.perf_counter()

    def _save_plainly(self) -> None:
        """The files that transformers' trainer would write."""
        self._backend.model.save_pretrained(self._plain)
        torch.save(self._backend.optimizer.state_dict(), self._plain / "optimizer.pt")

    def _time(self, name: str, save: Callable[[], None]) -> None:
        if failure := self.saver.settle():
            raise failure
        # A save that follows a deletion is much faster, so both kinds get one.
        self._save_plainly()
        remove(self._plain)
        os.sync()
        started = time.perf_counter()
        save()
        self.seconds[name].append(time.perf_counter() - started)
        print(f"{name}: {self.seconds[name][-1]:.2f} s", file=sys.stderr)


def benchmark(
    output: Annotated[str, typer.Argument(metavar="URI", help="Used, and left as it was.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print the median seconds of each kind, and their `ratio`, as one line of JSON."""
    values = {
        "name": "benchmark",
        "method": "sft",
        "model": model,
        "data": {"train": "builtin:arithmetic", "max_train": 200},
        "sft": {"batch_size": 4, "max_steps": rounds * _STEPS_IN_A_ROUND + 2, "eval_size": 0},
        "checkpoint": {"every_steps": _STEPS_IN_A_ROUND, "keep": 1},
    }
    job: Any = parse_job(values, "the benchmark")
    workspace = Workspace.for_output(f"{output.rstrip('/')}/benchmark-{secrets.token_hex(4)}")
    rows = load_splits(job.data, read_conversation, job.seed).train
    try:
        with (
            workspace.owned(),
            patch("refine_core.training.trainer.CheckpointManager", TimedManager),
        ):
            train_sft(Context(job, workspace, "sft"), ModelSpec.of(job, model), rows, job.sft)
        size = sum(entry.size for entry in workspace.store.list("sft/checkpoints").values())
    finally:
        workspace.store.delete("")
        remove(workspace.folder)
    found = {name: median(values) for name, values in TimedManager.seconds.items()}
    found |= {"gigabytes": size / 1e9, "ratio": found["checkpoint"] / found["plain_save"]}
    print(json.dumps({name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    try:
        typer.run(benchmark)
    except RefineError as error:
        sys.exit(f"Error: {error}")
