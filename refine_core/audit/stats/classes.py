"""Macro-F1. `gold` and `given` number each response's classes from 0, and -1 is no class."""

from dataclasses import replace

import numpy as np

from refine_core.audit.stats import intervals
from refine_core.audit.stats.intervals import Array, Estimate, Index, Weight


def macro_f1(gold: Index, given: Index, problem: Index, weight: Weight = None) -> Estimate:
    """The mean F1 of the classes that are some response's gold.

    The delta method knows that one mistake harms two classes, but not that a rare class may only
    have been lucky. Each class's own Wilson interval does, so the interval spans both.
    """
    w = np.ones(len(gold)) if weight is None else weight
    gold, given, f1, sizes = _by_class(gold, given, w)
    cost = np.append(f1 / sizes, 0)
    effects = (2 * (gold == given) / sizes[gold] - cost[gold] - cost[given]) * w.sum() / len(f1)
    found = intervals.mean(float(f1.mean()) + effects, problem, 0, 1, weight)
    metric = replace(found.metric, value=float(f1.mean()))
    if metric.low is None or metric.high is None:
        return replace(found, metric=metric)
    pairs = np.concatenate([np.c_[gold, problem], np.c_[given, problem][given >= 0]])
    problems = np.bincount(np.unique(pairs, axis=0)[:, 0])
    # F1 is 2J / (1 + J), where J is the share of hits among the responses that touch the class.
    ends = np.array([*map(intervals.wilson, (f1 / (2 - f1)).tolist(), problems.tolist())])
    below, above = np.linalg.norm(2 * ends / (1 + ends) - f1[:, None], axis=0) / len(f1)
    low, high = float(f1.mean() - below), float(f1.mean() + above)
    # The F1 of a rare class is too low on average, by this much to the second order.
    bias = float((f1 * (1 - f1) / problems).mean())
    high = min(1.0, max(high, metric.high) + bias)
    return replace(found, metric=replace(metric, low=min(low, metric.low), high=high))


def largest_step(gold: Index, given: Index, weight: Array) -> float:
    """How far one more problem of these classes could move the macro-F1."""
    *_, sizes = _by_class(gold, given, weight)
    return 2 / (float(sizes.min()) + 1) / len(sizes)


def _by_class(gold: Index, given: Index, w: Array) -> tuple[Index, Index, Array, Array]:
    """Both renumbered, each class's F1, and how often it is the gold plus how often it is given."""
    classes, gold = np.unique(gold, return_inverse=True)
    given = np.where(np.isin(given, classes), np.searchsorted(classes, given), -1)
    sizes = np.bincount(gold, w) + np.bincount(given + 1, w, len(classes) + 1)[1:]
    f1 = 2 * np.bincount(gold, w * (gold == given)) / sizes
    return gold, given, f1, sizes.astype(float)
