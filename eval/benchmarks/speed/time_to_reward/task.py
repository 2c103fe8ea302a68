"""What both sides learn, and how far: the task and the settings of jobs/laptop/grpo.yaml."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refine_core.data.records import Problem, Response
from refine_core.data.synthetic.extremes import extreme_problems
from refine_core.grading.grader import grade_all
from refine_core.user_code.functions import load_named

_BREVITY = f"{Path(__file__).parents[4] / 'jobs/laptop/rewards.py'}:brevity"
_BREVITY_WEIGHT = 0.1
_TRAINING_PROBLEMS = 1000


@dataclass(frozen=True)
class Task:
    target: float = 0.6
    """The greedy accuracy to reach."""
    held_out: int = 128
    check_every: int = 4
    step_cap: int = 100
    rates: tuple[float, ...] = (2e-5, 4e-5, 1e-5)
    """The learning rates to choose from, in the order in which they are tried."""
    prompts: int = 4
    samples: int = 8
    new_tokens: int = 32
    temperature: float = 0.8
    rows_per_pass: int = 8
    """Of both sides. Stock TRL is slower with more."""

    def training_problems(self, seed: int) -> list[Problem]:
        return _problems(extreme_problems("train", _TRAINING_PROBLEMS, seed))

    def held_out_problems(self, seed: int) -> list[Problem]:
        """No other seed has their numbers, nor has any training problem."""
        return _problems(extreme_problems("eval", self.held_out * (seed + 1), 0)[-self.held_out :])


def _problems(rows: Sequence[dict[str, Any]]) -> list[Problem]:
    return [Problem(row["id"], row["question"], row["gold"]) for row in rows]


def are_right(questions: Sequence[str], golds: Sequence[Any], texts: Sequence[str]) -> list[bool]:
    rows = enumerate(zip(questions, golds, texts, strict=True))
    grades = grade_all([Response(number, *row) for number, row in rows])
    return [grade.verdict == "correct" for grade in grades]


def reward(
    prompts: list[Any], completions: list[Any], completion_ids: list[Any], gold: list[str], **_: Any
) -> list[float | None]:
    """The job's two rewards as one function, which both trainers can call."""
    questions, texts = ([turns[-1]["content"] for turns in x] for x in (prompts, completions))
    brevities = load_named(_BREVITY, "reward")(completion_ids)
    pairs = zip(are_right(questions, gold, texts), brevities, strict=True)
    return [is_right + _BREVITY_WEIGHT * brevity for is_right, brevity in pairs]
