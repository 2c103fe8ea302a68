"""A stage: one resumable step of a job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from refine_core.context import Context, J, Summary


@dataclass(frozen=True)
class Stage(Generic[J]):
    """One step of a method, run in a process of its own on every rank, if it is `distributed`.

    `run` returns a summary, of which run.json gets the first rank's.
    It imports torch itself if it needs it.
    `reads` names the job keys and inputs that its result depends on, beyond those of the stages
    before it, the seed and, if it `uses_model`, the job's model, template and precision.
    """

    name: str
    run: Callable[[Context[J]], Summary]
    reads: tuple[str, ...]
    uses_model: bool = True
    distributed: bool = True
