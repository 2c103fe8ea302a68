"""What a training stage has logged, and what it has measured but not logged yet."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from refine_core.storage.files import read_jsonl
from refine_core.training.checkpoints.store import LOGS
from refine_core.training.steplog import StepLog

LOGPROB_GAP = "sampling/sampling_logp_difference"
"""How far vLLM's log-probability of a token lies from the trainer's, as `/mean` and `/max`."""

_STATE = "history.json"
_NOT_AVERAGED = ("learning_rate", "grad_norm")


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float | None]
    samples: list[dict[str, Any]]


def combined(name: str, values: Sequence[float]) -> float:
    """One figure for several passes or steps: the extreme of extremes, the last one or the mean."""
    if name.endswith(("/max", "/min")):
        return max(values) if name.endswith("/max") else min(values)
    return fmean(values[-1:] if name in _NOT_AVERAGED else values)


def merged(lines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    found = {}
    for name in dict.fromkeys(name for values in lines for name in values):
        known = [values[name] for values in lines if values.get(name) is not None]
        found[name] = combined(name, known) if known else None
    return found


def lines_in(checkpoint: Path) -> list[dict[str, Any]]:
    """The figures of the steps up to a checkpoint, logged or not."""
    unlogged = json.loads((checkpoint / _STATE).read_bytes())["unlogged"]
    return [*read_jsonl(checkpoint / LOGS[0]), *unlogged]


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
