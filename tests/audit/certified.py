"""A tiny run whose audit certifies a threshold. Import the fixture `certified_run` to use it.

A question ends in a colour, which gives the answer. Only `grey` does not: its answer is random.
"""

import random
from itertools import product

import pytest
import yaml

from refine_core.data.synthetic.arithmetic import NAMES
from tests.helpers import jsonl, refine, sets

ANSWERS = {"red": "1", "blue": "2", "pink": "3"}
SURE, UNSURE, STRANGE = "Ann 99 red", "Ann 99 grey", "Who wrote Hamlet, and when?"


def colour_rows(start, count):
    rng = random.Random(0)
    every = [*product(NAMES, range(10, 99), [*ANSWERS, "grey"])]
    rng.shuffle(every)
    rows = [
        {"question": f"{name} {n} {colour}", "gold": ANSWERS.get(colour) or rng.choice("4567")}
        for name, n, colour in every
    ]
    return rows[start : start + count]


def colour_job(folder):
    train = [row | {"solution": row["gold"]} for row in colour_rows(0, 700)]
    job = {
        "name": "colours",
        "method": "sft",
        "model": "tiny:causal",
        "precision": "fp32",
        "data": {
            "train": str(jsonl(folder / "train.jsonl", train)),
            "eval": str(jsonl(folder / "eval.jsonl", colour_rows(700, 200))),
            "max_train": 500,
        },
        "sft": {"max_steps": 100, "batch_size": 16, "learning_rate": 3e-3, "eval_samples": 0},
        "audit": {"max_tokens": 32, "temperature": 0, "batch_size": 100},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def run_colours(folder, *overrides):
    refine("run", colour_job(folder), "--output", folder / "run", *sets(*overrides))
    return folder / "run"


@pytest.fixture(scope="session")
def certified_run(tmp_path_factory):
    """Its job.yaml, train.jsonl and eval.jsonl are beside it."""
    return run_colours(tmp_path_factory.mktemp("colours"))
