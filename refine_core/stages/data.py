"""A stage's data: the job's own, or rows that an earlier stage made."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from refine_core.config.job import Job, Source
from refine_core.config.tools import ToolUse
from refine_core.context import Context, Summary
from refine_core.data.layouts.environments import read_environment_row
from refine_core.data.layouts.problems import read_conversation, read_problem, read_prompt_row
from refine_core.data.parsing import Layout
from refine_core.data.records import Conversation, Problem
from refine_core.data.sources import R, Splits, digest, load_all, load_splits
from refine_core.stages.base import Inputs

T = TypeVar("T")


@dataclass(frozen=True)
class Selection(Generic[T]):
    """Rows to train on, with held-out ones, and counts for the stage's summary."""

    rows: Sequence[T]
    held: Sequence[T] | None = None
    """Only GRPO and PPO take them. Without any, a stage holds out some of its rows."""
    summary: Summary = field(default_factory=dict)


@dataclass(frozen=True)
class Rows(Generic[T]):
    """What a stage trains on. `load` runs in the stage, so it may read earlier stages' results."""

    load: Callable[[Context[Any]], Sequence[T] | Selection[T]]
    _: KW_ONLY
    preview: Callable[[], Sequence[T]] = tuple
    """Rows like them that are known before the run, for the check."""
    reads: tuple[str, ...] = ()
    inputs: Callable[[], Inputs] = Inputs

    def select(self, context: Context[Any]) -> Selection[T]:
        found = self.load(context)
        return found if isinstance(found, Selection) else Selection(found)


@dataclass(frozen=True)
class JobData(Generic[R]):
    """A job's `data` in one layout. It is read once, on first use, so a recipe costs nothing."""

    load: Callable[[], Splits[R]]
    read: Callable[[Sequence[Source], int], Sequence[R]] = lambda sources, limit: ()
    """Further sources in that layout, of which a generated one makes `limit` rows."""

    @staticmethod
    def problems(job: Job, with_gold: bool = True) -> "JobData[Problem]":
        layout: Layout[Problem] = read_problem if with_gold else read_prompt_row
        if any(isinstance(own, ToolUse) and own.environment for _, own in job):
            layout = read_environment_row
        return JobData._of(job, layout)

    @staticmethod
    def conversations(job: Job) -> "JobData[Conversation]":
        return JobData._of(job, read_conversation)

    @staticmethod
    def _of(job: Job, layout: Layout[R]) -> "JobData[R]":
        return JobData(
            partial(load_splits, job.data, layout, job.seed, scorer=job.scorer),
            partial(load_all, layout=layout, seed=job.seed, scorer=job.scorer),
        )

    @cached_property
    def splits(self) -> Splits[R]:
        return self.load()

    @property
    def train(self) -> Rows[R]:
        return Rows(
            lambda _: self.splits.train,
            preview=lambda: self.splits.train,
            reads=("data.train",),
            inputs=self.inputs,
        )

    def inputs(self) -> Inputs:
        return self._inputs

    @cached_property
    def _inputs(self) -> Inputs:
        parts = {"data.train": self.splits.train, "data.eval": self.splits.eval}
        hashes = {key: digest(rows) for key, rows in parts.items()}
        return Inputs(hashes, {key: len(rows) for key, rows in parts.items()}, splits=self.splits)
