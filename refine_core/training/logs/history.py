"""What a training stage has logged, and what it has measured but not logged yet."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from refine_core.models.transfer import to_lists
from refine_core.storage.files import encode, json_line, new_file, read_jsonl
from refine_core.training.checkpoints.store import LOGS
from refine_core.training.evaluation import Evaluation

_STATE = "history.json"
_NOT_AVERAGED = ("learning_rate", "grad_norm")
_MAXIMA = ("/max", "clip_ratio/high_max", "max_reward")
_MINIMA = ("/min", "clip_ratio/low_min", "min_reward")


def _combined(
    name: str, values: Sequence[float], rest: Callable[[Sequence[float]], float]
) -> float:
    return (max if name.endswith(_MAXIMA) else min if name.endswith(_MINIMA) else rest)(values)


def summed(parts: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """One update's figures from those of its passes: the sum, or the extreme of extremes.

    It waits for the device once, however many of them are tensors.
    """
    figures, found = [pair for part in parts for pair in part.items()], defaultdict(list)
    read = chain(*to_lists([value for _, value in figures if isinstance(value, Tensor)]))
    for name, value in figures:
        found[name].append(next(read) if isinstance(value, Tensor) else float(value))
    return {name: _combined(name, values, sum) for name, values in found.items()}


def merged(lines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One line for several updates or steps: the extreme of extremes, the last or the mean."""
    found = {}
    for name in dict.fromkeys(name for values in lines for name in values):
        known = [values[name] for values in lines if values.get(name) is not None]
        known = known[-1:] if name in _NOT_AVERAGED else known
        found[name] = _combined(name, known, fmean) if known else None
    return found


def lines_in(checkpoint: Path) -> list[dict[str, Any]]:
    """The figures of the steps up to a checkpoint, logged or not."""
    unlogged = json.loads((checkpoint / _STATE).read_bytes())["unlogged"]
    return [*read_jsonl(checkpoint / LOGS[0]), *unlogged]


class StepLog:
    """Appends JSON lines to those that a checkpoint kept, so that no step is there twice."""

    def __init__(self, path: Path, kept: Path | None) -> None:
        self.path = path
        with new_file(path) as file:
            file.write(kept.read_bytes() if kept else b"")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        row = {"step": step} | {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values.items()
        }
        with self.path.open("ab") as file:
            file.write(encode(json_line(row)))


class History:
    """All of it goes into each checkpoint, so the logs do not depend on where a run stopped."""

    def __init__(self, folder: Path, checkpoint: Path | None, writes: bool) -> None:
        state = json.loads((checkpoint / _STATE).read_bytes()) if checkpoint else {}
        self.unlogged: list[dict[str, Any]] = state.get("unlogged", [])
        self.last: dict[str, Any] = state.get("last", {})
        names = LOGS if writes else ()
        self._logs = [StepLog(folder / n, checkpoint / n if checkpoint else None) for n in names]

    def log(self, step: int, evaluation: Evaluation | None) -> None:
        """Write one line for the steps since the last one."""
        self.last, self.unlogged = merged(self.unlogged), []
        if evaluation:
            self.last |= {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        if self._logs:
            metrics, samples = self._logs
            for sample in evaluation.samples if evaluation else ():
                samples.write(step, sample)
            metrics.write(step, self.last)

    def save(self, folder: Path) -> None:
        if self._logs:
            (folder / _STATE).write_text(json.dumps({"unlogged": self.unlogged, "last": self.last}))
        for log in self._logs:
            shutil.copyfile(log.path, folder / log.path.name)
