"""Reward functions, as a user would write them."""

import math
import os
import random
import time
from pathlib import Path


def digits(completions, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(c in "0123456789" for c in text) / max(1, len(text)) for text in texts]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


async def level(completions, level, log_metric, **kwargs):
    log_metric("seen", len(completions))
    return [value or None for value in level]


def too_few(completions, **kwargs):
    return [1.0]


def failing(completions, **kwargs):
    return [1 / 0]


def no_kwargs(completions):
    return []


def gated(completions, trainer_state, **kwargs):
    """`digits`, but a step waits for as long as the folder $GATES has a file of its number."""
    gate = Path(os.environ["GATES"]) / str(trainer_state.global_step)
    while gate.exists():
        gate.with_suffix(f".rank-{os.environ.get('RANK', 0)}").touch()
        time.sleep(0.02)
    return digits(completions)


def failing_on_rank_1(completions, trainer_state, **kwargs):
    return [1 / (os.environ["RANK"] != "1" or trainer_state.global_step < 3)] * len(completions)


def low_bytes(completion_ids, **kwargs):
    """The share of tokens in the first quarter of a tiny model's vocabulary."""
    return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]


def only_odd(completion_ids, **kwargs):
    return [ids[0] / 100 if ids[0] % 2 else None for ids in completion_ids]


def never(completions, **kwargs):
    return [None] * len(completions)


def nan(completions, **kwargs):
    return [math.nan] * len(completions)


def from_step_3(completions, trainer_state, **kwargs):
    return digits(completions) if trainer_state.global_step >= 2 else never(completions)


def until_step_2(completions, trainer_state, **kwargs):
    return digits(completions) if trainer_state.global_step < 2 else nan(completions)


def at_the_end(completions, trainer_state, **kwargs):
    is_last = trainer_state.global_step == trainer_state.max_steps - 1
    return digits(completions) if is_last else never(completions)


def one_row(gold, **kwargs):
    return [1.0 if each == "3" else None for each in gold]


def when_right(completions, gold, **kwargs):
    return [1.0 if c[0]["content"] == g else None for c, g in zip(completions, gold, strict=True)]


def returning(returned, **kwargs):
    return returned[0]


def mean_id(completion_ids, **kwargs):
    """Two completions all but never tie, whatever the model."""
    return [sum(ids) / len(ids) / 1000 for ids in completion_ids]


def on_every_third_row(completion_ids, gold, **kwargs):
    """The groups of the other rows tie."""
    pairs = zip(mean_id(completion_ids), gold, strict=True)
    return [value if int(own) % 3 == 0 else 1.0 for value, own in pairs]


def of_the_row(gold, **kwargs):
    return [float(each) for each in gold]


def of_the_step(completions, trainer_state, **kwargs):
    return [trainer_state.global_step] * len(completions)


def first_only(completions, **kwargs):
    return [1.0, *never(completions[1:])]


def noise(completions, **kwargs):
    return [random.random() for _ in completions]


def only_in_step_1(completion_ids, trainer_state, **kwargs):
    return constant(completion_ids) if trainer_state.global_step else mean_id(completion_ids)
