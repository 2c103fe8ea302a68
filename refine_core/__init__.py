"""Refine trains language models to reason in ways that people can check, and then checks them.

The names exported here are the public API. Every submodule is private.
"""

from refine_core.api import audit_responses, grade
from refine_core.audit.stats.intervals import Metric
from refine_core.config import Job
from refine_core.data.records import Response
from refine_core.errors import GateError, InputError, RefineError, StoppedError, TransientError
from refine_core.grading.grader import Grade
from refine_core.methods.refiner.task import Mistake, Task
from refine_core.runs.jobs import load_job
from refine_core.runs.runner import run_job
from refine_core.training.functions import RewardFunction

__all__ = [
    "GateError",
    "Grade",
    "InputError",
    "Job",
    "Metric",
    "Mistake",
    "RefineError",
    "Response",
    "RewardFunction",
    "StoppedError",
    "Task",
    "TransientError",
    "audit_responses",
    "grade",
    "load_job",
    "run_job",
]
