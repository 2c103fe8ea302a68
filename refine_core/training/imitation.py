"""Training on rows of named targets, with the best held-out loss kept."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from refine_core.context import Summary
from refine_core.models.labels import Labelled
from refine_core.models.logprobs import label_logprobs
from refine_core.training.best import Best
from refine_core.training.history import Evaluation
from refine_core.training.loop import train_and_export
from refine_core.training.monitor import Course
from refine_core.training.objective import Objective, Row
from refine_core.training.setup import Setup, data_order
from refine_core.training.steps import Step, StepTrainer
from refine_core.training.zero import whole_weights

T = TypeVar("T")
_TRADING_BATCHES = 16


@dataclass(frozen=True)
class Validation:
    rows: Sequence[Row]
    checks: Collection[int]
    """The steps whose models may be exported, if `keep_best`."""
    keep_best: bool
    samples: Callable[[Any], list[dict[str, Any]]] = lambda _: []
    """What the model writes, for the log."""


def imitate(
    setup: Setup,
    steps: int,
    prepare: Callable[[StepTrainer, int], Step],
    weights: Mapping[str, float],
    held: Validation,
    dropout: bool = False,
) -> Summary:
    trainer: StepTrainer = StepTrainer(
        setup, [1] * steps, lambda n: prepare(trainer, n), lambda _: Objective(weights), dropout
    )
    model = trainer.model
    best = Best(setup, model, steps) if held.keep_best and held.rows else None

    def mean_loss(rows: Sequence[Labelled]) -> float:
        logprobs = setup.rank_group.split(lambda part: label_logprobs(model, part), rows)
        return -fmean(logprob for row in logprobs for logprob in row)

    def evaluate() -> Evaluation:
        with whole_weights(trainer), setup.spec.autocast():
            named = {n: [row.targets[n] for row in held.rows if n in row.targets] for n in weights}
            losses = {name: mean_loss(rows) for name, rows in named.items() if rows}
            shown = held.samples(model)
        total = sum(weights[name] * loss for name, loss in losses.items())
        metrics = {"loss": total} | {f"loss/{name}": loss for name, loss in losses.items()}
        if best and trainer.steps_done in held.checks:
            best.consider(trainer.steps_done, -total, metrics)
        return Evaluation(metrics, shown)

    course = Course(checks=held.checks, kept=[best] if best else [])
    return train_and_export(setup, trainer, evaluate if held.rows else None, course, best)


def like_batches(
    items: Sequence[T], count: int, size: int, seed: int, length: Callable[[T], int]
) -> list[list[T]]:
    """Neighbouring batches trade rows, so that each holds items of like length."""
    order, rng, batches = data_order(len(items), count * size, seed), random.Random(seed), []
    # Within a span of several epochs, a batch would be copies of one row.
    span = size * max(1, min(_TRADING_BATCHES, len(items) // size))
    for start in range(0, len(order), span):
        rows = sorted((items[row] for row in order[start : start + span]), key=length)
        own = [rows[i : i + size] for i in range(0, len(rows), size)]
        batches += rng.sample(own, len(own))
    return batches
