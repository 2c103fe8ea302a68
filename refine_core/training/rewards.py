"""Rewards for a batch of completions: built-in ones, the user's functions, models and judges."""

import asyncio
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from refine_core.config import Job
from refine_core.data.records import Problem, Response
from refine_core.errors import InputError, RefineError, excerpt
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.inference.names import folder_digest
from refine_core.judges.rating import Rater
from refine_core.storage.files import sha256
from refine_core.storage.mirror import is_s3
from refine_core.training.settings import RewardSpec
from refine_core.user_code import (
    BUILT_IN,
    RewardFunction,
    code_file,
    load_function,
    located,
)

_THINK_FORMAT = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


@dataclass(frozen=True)
class Rollouts:
    problems: Sequence[Problem]
    texts: Sequence[str]
    ids: Sequence[list[int]]
    trainer_state: Any = None

    def grades(self, rules: Rules = "strict") -> list[Grade]:
        pairs = zip(self.problems, self.texts, strict=True)
        return grade_all([Response(p.id, p.question, p.gold, t) for p, t in pairs], rules=rules)


@dataclass(frozen=True)
class Scores:
    parts: list[dict[str, float | None]]
    """For each completion, each part's value. All are None if it is unscored."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """Further values for the log. They are kept apart, so that the ranks' can be pooled."""

    @property
    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.metrics.items() if values}


Scorer = Callable[[Rollouts], Sequence[float | None]]
"""A reward of our own, whose None is a failure to score."""


class Reward(Protocol):
    @property
    def weights(self) -> Mapping[str, float]: ...

    def score(self, rollouts: Rollouts) -> Scores: ...


def total(parts: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    terms = [weights[name] * value for name, value in parts.items() if value is not None]
    return sum(terms) if terms else None


def think_format(text: str) -> float:
    """1 for exactly one think block with content, followed by a reply."""
    match = _THINK_FORMAT.fullmatch(text) if text.count("think>") == 2 else None
    return float(bool(match and match[1].strip() and match[2].strip()))


def check_rewards(specs: Sequence[RewardSpec]) -> str:
    """Find what would fail later, without loading a model. Return the hashes of their files."""
    titles, hashes = [spec.title for spec in specs], []
    for spec in specs:
        if titles.count(spec.title) > 1:
            raise InputError(f"The job has two rewards named {spec.title!r}. Give one a `name`.")
        if spec.function and spec.function not in BUILT_IN:
            load_function(spec.function)
            hashes += [sha256(file)] if (file := code_file(spec.function)) else []
        elif spec.model and not is_s3(spec.model):
            hashes += [digest] if (digest := folder_digest(spec.model)) else []
    return " ".join(hashes)


class WeightedRewards:
    """The rewards that a job lists. Make it before the trainer, whose ZeRO-3 shards models."""

    def __init__(self, specs: Sequence[RewardSpec], job: Job | None = None) -> None:
        self.weights = {spec.title: spec.weight for spec in specs}
        self._loop = asyncio.Runner()
        self._functions: dict[str, RewardFunction] = {}
        self._scorers: dict[str, Scorer] = {}
        for spec in specs:
            if spec.function and spec.function not in BUILT_IN:
                self._functions[spec.title] = load_function(spec.function)
            else:
                self._scorers[spec.title] = _scorer(spec, job)

    def score(self, rollouts: Rollouts) -> Scores:
        logged: dict[str, list[float]] = defaultdict(list)
        columns = {name: scorer(rollouts) for name, scorer in self._scorers.items()}
        # With only one of these missing, the other parts would rank an unscored answer as bad.
        unscored = {i for values in columns.values() for i, x in enumerate(values) if x is None}
        columns |= {name: self._call(name, rollouts, logged) for name in self._functions}
        parts = [
            {name: None if i in unscored else columns[name][i] for name in self.weights}
            for i in range(len(rollouts.texts))
        ]
        return Scores(parts, logged)

    def _call(
        self, name: str, rollouts: Rollouts, logged: dict[str, list[float]]
    ) -> list[float | None]:
        problems = rollouts.problems
        names = dict.fromkeys(column for problem in problems for column in problem.columns)
        arguments: dict[str, Any] = {n: [p.columns.get(n) for p in problems] for n in names}
        arguments.pop("prompt", None)
        arguments |= {
            "gold": [problem.gold for problem in problems],
            "prompts": [[dict(turn) for turn in problem.prompt] for problem in problems],
            "completions": [[{"role": "assistant", "content": text}] for text in rollouts.texts],
            "completion_ids": [list(ids) for ids in rollouts.ids],
            "trainer_state": rollouts.trainer_state,
            "log_metric": lambda name, value: logged[f"custom/{name}"].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        try:
            values: Any = self._functions[name](**arguments)
            if inspect.iscoroutine(values):
                values = self._loop.run(values)
        except Exception as error:
            raise RefineError(f"The reward function {name} failed: {located(error)}") from None
        return _checked(name, values, len(problems))


def _scorer(spec: RewardSpec, job: Job | None) -> Scorer:
    if spec.judge:
        rater = Rater(spec.judge, spec.rubric)
        return lambda rollouts: rater.rate(rollouts.problems, rollouts.texts)
    if spec.model:
        from refine_core.inference.models import ModelSpec
        from refine_core.inference.reward_model import RewardModel

        model = RewardModel(ModelSpec.of(job, spec.model) if job else ModelSpec(spec.model))
        return lambda rollouts: model.score([p.prompt for p in rollouts.problems], rollouts.texts)
    if spec.function == "think_format":
        return lambda rollouts: [think_format(text) for text in rollouts.texts]
    values = {"correct": 1.0, "wrong": 0.0, "unscored": None}
    return lambda rollouts: [values[grade.verdict] for grade in rollouts.grades()]


def _checked(name: str, values: Any, count: int) -> list[float | None]:
    try:
        numbers = [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isinf, numbers)):
        raise InputError(
            f"The reward function {name} returned {excerpt(values)} for {count} completions. "
            "Return a list with one finite number, or None, for each."
        )
    return [None if math.isnan(number) else number for number in numbers]
