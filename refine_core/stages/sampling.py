"""Sampling inside a stage: from a model of the run, or from one that the job names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.config.job import Endpoint
from refine_core.context import Context
from refine_core.data.records import Problem, Response
from refine_core.generation.connect import connect, open_model
from refine_core.generation.generator import Generator
from refine_core.grading.grader import Grade
from refine_core.models.names import check_model_name
from refine_core.stages.base import model_spec
from refine_core.storage.mirror import is_s3
from refine_core.telemetry import meter


def sample_responses(
    context: Context[Any],
    problems: Sequence[Problem],
    *,
    samples: int,
    max_tokens: int,
    temperature: float | None = None,
    model: str = "base",
) -> list[tuple[Response, Grade]]:
    """Answers of the stage `model`, graded by the job's scorer. Every rank must ask the same.

    The ranks share the work, and a stage that is stopped keeps the batches that it has.
    """
    job, how = context.job, Audit(samples=samples, max_tokens=max_tokens, temperature=temperature)
    with open_model(
        model_spec(context, model), how.batch_size, context.journal(model)
    ) as generator:
        found = ModelAudit.of_model(generator, problems, how, job.seed, job.scorer)
    return [(row.response, row.grade) for row in found.rows]


@contextmanager
def open_teacher(context: Context[Any], teacher: Endpoint) -> Iterator[Generator]:
    how = context.job.model_dump(include={"precision", "trust_remote_code", "engine"})
    with connect(teacher, context.journal("teacher"), **how) as generator, meter.phase("sample"):
        yield generator


def check_local(*endpoints: Endpoint | None) -> None:
    """Refuse the name of a model that a later stage could not load."""
    for own in endpoints:
        if own and not own.url and not is_s3(own.model):
            check_model_name(own.model)
