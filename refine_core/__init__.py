"""Refine trains language models to reason in ways that people can check, and then checks them.

The names exported here are the public API. Every submodule is private.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from refine_core.telemetry.messages import set_up_logging

if TYPE_CHECKING:
    from refine_core.api.grading import audit_responses, grade
    from refine_core.api.jobs import load_job, run_job, train
    from refine_core.api.result import Result, load_run
    from refine_core.audit.job import AuditedJob
    from refine_core.audit.metrics.catalog import MetricSpec
    from refine_core.audit.stats.intervals import Metric
    from refine_core.config.job import Job
    from refine_core.config.sections import Settings
    from refine_core.config.training import Sft
    from refine_core.context import Context
    from refine_core.data.records import Conversation, Response
    from refine_core.errors import GateError, InputError, RefineError, StoppedError, TransientError
    from refine_core.grading.grader import Grade
    from refine_core.methods.base import Method
    from refine_core.methods.refiner.tasks.base import Mistake, Task
    from refine_core.stages.audit import audit_stage
    from refine_core.stages.base import Stage
    from refine_core.stages.builders import (
        RewardedGrpo,
        RewardedPpo,
        grpo_stage,
        ppo_stage,
        sft_stage,
    )
    from refine_core.stages.data import JobData, Rows
    from refine_core.stages.sampling import sample_responses
    from refine_core.user_code.functions import RewardFunction

__all__ = [
    "AuditedJob",
    "Context",
    "Conversation",
    "GateError",
    "Grade",
    "InputError",
    "Job",
    "JobData",
    "Method",
    "Metric",
    "MetricSpec",
    "Mistake",
    "RefineError",
    "Response",
    "Result",
    "RewardFunction",
    "RewardedGrpo",
    "RewardedPpo",
    "Rows",
    "Settings",
    "Sft",
    "Stage",
    "StoppedError",
    "Task",
    "TransientError",
    "audit_responses",
    "audit_stage",
    "grade",
    "grpo_stage",
    "load_job",
    "load_run",
    "ppo_stage",
    "run_job",
    "sample_responses",
    "sft_stage",
    "train",
]

_MODULES = {
    "api.grading": ["audit_responses", "grade"],
    "api.jobs": ["load_job", "run_job", "train"],
    "api.result": ["Result", "load_run"],
    "audit.job": ["AuditedJob"],
    "audit.metrics.catalog": ["MetricSpec"],
    "audit.stats.intervals": ["Metric"],
    "config.job": ["Job"],
    "config.sections": ["Settings"],
    "config.training": ["Sft"],
    "context": ["Context"],
    "data.records": ["Conversation", "Response"],
    "errors": ["GateError", "InputError", "RefineError", "StoppedError", "TransientError"],
    "grading.grader": ["Grade"],
    "methods.base": ["Method"],
    "methods.refiner.tasks.base": ["Mistake", "Task"],
    "stages.audit": ["audit_stage"],
    "stages.base": ["Stage"],
    "stages.builders": ["RewardedGrpo", "RewardedPpo", "grpo_stage", "ppo_stage", "sft_stage"],
    "stages.data": ["JobData", "Rows"],
    "stages.sampling": ["sample_responses"],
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
