"""Rewards for a batch of completions: built-in ones, the user's functions, models and judges."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean
from typing import Any, Protocol, Self

from refine_core.config.job import Job
from refine_core.data.records import Problem, Response
from refine_core.errors import InputError, suggest
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.grading.scorers import AUTO
from refine_core.judges.rating import Rater
from refine_core.models.names import folder_digest
from refine_core.rollouts.calibration import (
    CALIBRATION,
    ConfidenceScore,
    calibration_reward,
    confidence_metrics,
    earned_by_answer,
    squared_gap,
)
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.storage.mirror import is_s3
from refine_core.user_code.functions import UserFunction, arguments_of, code_digest, is_own

GRADED = ("accuracy", CALIBRATION)
"""The rewards that read the scorer's verdict."""
BUILT_IN = (*GRADED, "think_format")
_THINK_FORMAT = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


@dataclass(frozen=True)
class Rollouts:
    problems: Sequence[Problem]
    texts: Sequence[str]
    ids: Sequence[list[int]]
    trainer_state: Any = None
    episodes: Sequence[Episode] = ()
    """If they were played here. A text is the last turn, and the ids are of all the model's."""
    _grades: dict[tuple[str, Rules], list[Grade]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def of(cls, episodes: Sequence[Episode], trainer_state: Any) -> Self:
        problems, texts = [e.problem for e in episodes], [e.text for e in episodes]
        ids = [[*compress(e.token_ids, e.loss_mask)] for e in episodes]
        return cls(problems, texts, ids, trainer_state, episodes)

    def grades(self, scorer: str, rules: Rules = "strict") -> list[Grade]:
        """All rewards get the same verdicts, and a slow scorer runs once."""
        if (scorer, rules) in self._grades:
            return self._grades[scorer, rules]
        turns = [tuple(each.turns) for each in self.episodes] or [()] * len(self.texts)
        rows = zip(self.problems, self.texts, turns, strict=True)
        responses = [Response.to(problem, text, turns=own) for problem, text, own in rows]
        self._grades[scorer, rules] = grade_all(responses, scorer=scorer, rules=rules)
        return self._grades[scorer, rules]


@dataclass(frozen=True)
class Scores:
    parts: list[dict[str, float | None]]
    """For each completion, each part's value. All are None if it is unscored."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """Further values for the log. They are kept apart, so that the ranks' can be pooled."""
    confidences: Sequence[ConfidenceScore] = ()
    """For each completion, if its confidence's tokens have a reward of their own."""

    @property
    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.metrics.items() if values}


BuiltIn = Callable[[Rollouts], Sequence[float | None]]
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
            _load(spec.function)
            hashes += [code] if (code := code_digest([spec.function])) else []
        elif spec.model and not is_s3(spec.model):
            hashes += [digest] if (digest := folder_digest(spec.model)) else []
    return " ".join(hashes)


class WeightedRewards:
    """The rewards that a job lists, and under the name `environment` that one's `get_reward`."""

    def __init__(
        self, specs: Sequence[RewardSpec], job: Job | None = None, environment: str | None = None
    ) -> None:
        self.specs = {spec.title: spec for spec in specs}
        self.weights = {spec.title: spec.weight for spec in specs}
        self._functions: dict[str, UserFunction] = {}
        self._built_in: dict[str, BuiltIn] = {}
        for spec in specs:
            if spec.function and spec.function not in BUILT_IN:
                self._functions[spec.title] = _load(spec.function)
            else:
                self._built_in[spec.title] = _built_in(spec, job)
        if (name := environment) in self.specs:
            raise InputError(f"A reward has the environment's name, {name!r}. Give it a `name`.")
        if name:
            self.specs[name], self.weights[name] = RewardSpec(function=f"environment:{name}"), 1.0
        self._environment, self._scorer = name, job.scorer if job else AUTO

    def score(self, rollouts: Rollouts, known: Sequence[Mapping[str, float | None]] = ()) -> Scores:
        """`known` has, for each completion, the parts that were taken earlier."""
        logged: dict[str, list[float]] = defaultdict(list)
        columns = {name: self.values_of(name, rollouts) for name in self._built_in}
        # With only one of these missing, the other parts would rank an unscored answer as bad.
        unscored = {i for values in columns.values() for i, x in enumerate(values) if x is None}
        for name in (name for name in self.weights if name not in columns):
            if known and name in known[0]:
                columns[name] = [own[name] for own in known]
            else:
                columns[name] = self.values_of(name, rollouts, logged)
        parts = [
            {name: None if i in unscored else columns[name][i] for name in self.weights}
            for i in range(len(rollouts.texts))
        ]
        if not (names := [name for name, s in self.specs.items() if s.function == CALIBRATION]):
            return Scores(parts, logged)
        grades, weight = rollouts.grades(self._scorer), sum(self.weights[name] for name in names)
        confidences = [
            ConfidenceScore(-weight * squared_gap(g), dict.fromkeys(names, earned_by_answer(g)))
            for g in grades
        ]
        return Scores(parts, logged | confidence_metrics(grades), confidences if weight else ())

    def only_declines(self, name: str) -> bool:
        """Whether it is the user's function, and all scores that it left out were None."""
        declines = name in self._functions and not self._functions[name].has_given_nan
        return declines or name == self._environment

    def values_of(
        self, name: str, rollouts: Rollouts, logged: dict[str, list[float]] | None = None
    ) -> list[float | None]:
        """What one reward gives, whatever the others do."""
        if name == self._environment:
            return [each.earned for each in rollouts.episodes]
        if name in self._functions:
            log = defaultdict(list) if logged is None else logged
            return self._functions[name](_arguments(rollouts, log))
        values = self._built_in[name](rollouts)
        return [x if x is not None and math.isfinite(x) else None for x in values]


def _built_in(spec: RewardSpec, job: Job | None) -> BuiltIn:
    if spec.judge:
        rater = Rater(spec.judge, spec.rubric)
        return lambda rollouts: rater.rate(rollouts.problems, rollouts.texts)
    if spec.model:
        from refine_core.models.loading import ModelSpec
        from refine_core.models.reward_model import RewardModel

        model = RewardModel(ModelSpec.of(job, spec.model) if job else ModelSpec(spec.model))
        return lambda rollouts: model.score([p.prompt for p in rollouts.problems], rollouts.texts)
    if spec.function == "think_format":
        return lambda rollouts: [think_format(text) for text in rollouts.texts]
    scorer = job.scorer if job else AUTO
    if spec.function == CALIBRATION:
        return lambda rollouts: [*map(calibration_reward, rollouts.grades(scorer))]
    values = {"correct": 1.0, "wrong": 0.0, "unscored": None}
    return lambda rollouts: [values[grade.verdict] for grade in rollouts.grades(scorer)]


def _load(spec: str) -> UserFunction:
    if not is_own(spec):
        raise InputError(
            f"There is no built-in reward {spec!r}. {suggest(spec, BUILT_IN)} "
            "For your own, write file.py:name or module:name."
        )
    return UserFunction(spec, "reward")


def _arguments(rollouts: Rollouts, logged: dict[str, list[float]]) -> dict[str, Any]:
    given = arguments_of(rollouts.problems, rollouts.texts, [e.turns for e in rollouts.episodes])
    if environments := [e.environment for e in rollouts.episodes if e.environment is not None]:
        given["environments"] = environments
    return given | {
        "completion_ids": [list(ids) for ids in rollouts.ids],
        "trainer_state": rollouts.trainer_state,
        "log_metric": lambda name, value: logged[f"custom/{name}"].append(float(value)),
        "log_extra": lambda column, values: None,
    }
