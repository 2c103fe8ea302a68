"""Refine trains language models to reason in ways that people can check, and then checks them.

The names exported here are the public API. Every submodule is private.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from refine_core.telemetry.messages import set_up_logging

if TYPE_CHECKING:
    from refine_core.api import audit_responses, grade
    from refine_core.audit.stats.intervals import Metric
    from refine_core.config.job import Job
    from refine_core.data.records import Response
    from refine_core.errors import GateError, InputError, RefineError, StoppedError, TransientError
    from refine_core.grading.grader import Grade
    from refine_core.methods.refiner.task import Mistake, Task
    from refine_core.runs.jobs.loading import load_job
    from refine_core.runs.runner import run_job
    from refine_core.user_code.functions import RewardFunction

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

_MODULES = {
    "api": ["audit_responses", "grade"],
    "audit.stats.intervals": ["Metric"],
    "config.job": ["Job"],
    "data.records": ["Response"],
    "errors": ["GateError", "InputError", "RefineError", "StoppedError", "TransientError"],
    "grading.grader": ["Grade"],
    "methods.refiner.task": ["Mistake", "Task"],
    "runs.jobs.loading": ["load_job"],
    "runs.runner": ["run_job"],
    "user_code.functions": ["RewardFunction"],
}

set_up_logging()
# Where its image decoder does not load, importing vLLM logs a traceback, though text needs none.
# The filter is set here, since the processes that vLLM spawns import this package before vLLM.
logging.getLogger("vllm.utils.import_utils").addFilter(
    lambda record: "torchcodec" not in record.getMessage()
)


def __getattr__(name: str) -> object:
    """Names load on first use, so that `refine --help` waits for none of them."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
