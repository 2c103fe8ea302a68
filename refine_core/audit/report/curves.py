"""Training curves for the report, from the stages' metrics.jsonl."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from refine_core.storage.store import Store

_MOST_POINTS = 200
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Curve:
    stage: str
    name: str
    train: Points
    held_out: Points


def read_curves(store: Store, stages: Iterable[str]) -> list[Curve]:
    """A stage's reward if it has one, since a policy's loss says little; else its loss."""
    curves = []
    for stage in stages:
        lines = [json.loads(x) for x in (store.read(f"{stage}/metrics.jsonl") or b"").splitlines()]
        name = "reward" if any("reward" in line for line in lines) else "loss"
        train, held_out = (
            _thinned([(line["step"], line[key]) for line in lines if line.get(key) is not None])
            for key in (name, f"eval_{name}")
        )
        if train:
            curves.append(Curve(stage, name, train, held_out))
    return curves


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(float(part[-1][0]), fmean(value for _, value in part)) for part in parts]
