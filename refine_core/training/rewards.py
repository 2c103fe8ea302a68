"""Rewards for a batch of completions: built-in ones and the user's own functions."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from refine_core.data.records import Problem, Response
from refine_core.errors import InputError, RefineError, excerpt, suggest
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.training.settings import RewardSpec

RewardFunction = Callable[..., Sequence[float | None]]
"""TRL's signature: keyword arguments `prompts`, `completions`, `completion_ids` and each column of
the data, all lists. It returns one number for each completion, or None where it does not apply."""

BUILT_IN = ("accuracy", "think_format")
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


class WeightedRewards:
    """The rewards that a job lists."""

    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self.weights: dict[str, float] = {}
        self._functions: dict[str, RewardFunction] = {}
        self._loop = asyncio.Runner()
        for spec in specs:
            name = spec.function.rpartition(":")[2]
            if spec.function not in BUILT_IN:
                self._functions[name] = load_function(spec.function)
            if name in self.weights:
                raise InputError(f"grpo.rewards has two rewards named {name!r}. Rename one.")
            self.weights[name] = spec.weight

    def score(self, rollouts: Rollouts) -> Scores:
        logged: dict[str, list[float]] = defaultdict(list)
        columns: dict[str, Sequence[float | None]] = {}
        unscored: set[int] = set()
        for name in self.weights:
            if name in self._functions:
                columns[name] = self._call(name, rollouts, logged)
            elif name == "think_format":
                columns[name] = [think_format(text) for text in rollouts.texts]
            else:
                verdicts = [grade.verdict for grade in rollouts.grades()]
                columns[name] = [float(verdict == "correct") for verdict in verdicts]
                unscored = {i for i, verdict in enumerate(verdicts) if verdict == "unscored"}
        # With only `accuracy` missing, the other parts would rank an unscored answer as wrong.
        parts = [
            {name: None if i in unscored else values[i] for name, values in columns.items()}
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
            raise RefineError(f"The reward function {name} failed: {_located(error)}") from None
        return _checked(name, values, len(problems))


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


def reward_file(spec: str) -> Path | None:
    module = spec.rpartition(":")[0]
    return Path(module).expanduser() if module.endswith(".py") else None


def load_function(spec: str) -> RewardFunction:
    module_name, _, name = spec.rpartition(":")
    if not module_name:
        raise InputError(
            f"There is no built-in reward {spec!r}. {suggest(spec, BUILT_IN)} "
            "For your own, write file.py:name or module:name."
        )
    path = reward_file(spec)
    if path and not path.is_file():
        raise InputError(f"The reward file {path} does not exist. Check the path.")
    try:
        module = _import_file(path) if path else _import_module(module_name)
    except Exception as error:
        raise InputError(f"Cannot import the reward {spec}: {_located(error)}") from None
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        known = [n for n, value in vars(module).items() if callable(value)] or ["(none)"]
        raise InputError(f"{module_name} has no function {name!r}. {suggest(name, known)}")
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        raise InputError(
            f"The reward {spec} is called with every column of the data. "
            f"Define it as `def {name}(completions, **kwargs)`."
        )
    return function


def _import_module(name: str) -> Any:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.resolve()
    name = "_reward" + re.sub(r"\W", "_", str(path))
    if name not in sys.modules:
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _located(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename == __file__ or frame.filename.startswith("<")
    place = "" if is_ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
