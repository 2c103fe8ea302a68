"""Evaluation on held-out rows during training."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float | None]
    samples: list[dict[str, Any]]
    score: float = 0.0
    """What the best model is chosen by. More is better."""


@dataclass(frozen=True)
class Evaluator:
    evaluate: Callable[[int], Evaluation]
    """All ranks call it together, with the count of steps that are done."""
    checks: Collection[int] = ()
    """Steps that are evaluated whatever `eval_steps` is."""
    keep_best: bool = False
    """Whether the best of those is exported, in place of the last."""
