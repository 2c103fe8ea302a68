"""A job with `stages`: those of each entry in turn, and the audit of them all."""

from pathlib import Path
from typing import Any

from refine_core.context import Context
from refine_core.methods.base import Composite, Part, ask_model, put_question
from refine_core.methods.pipeline.audit import final_audit
from refine_core.methods.pipeline.settings import PipelineJob, job_class, schema_class
from refine_core.stages.base import Stage


def _stages(job: PipelineJob) -> list[Stage[Any]]:
    links = job.links()
    stages = [stage for link in links for stage in link.stages()]
    return [*stages, final_audit(job, links, stages)]


def _final(job: PipelineJob) -> str:
    return [*job.starts][-1]


def _parts(job: PipelineJob) -> list[Part]:
    links = job.links()
    return [*(link.part for link in links), Part(job.stand_in(links), {"audit": _stages(job)[-1]})]


def _ask(context: Context[PipelineJob], question: str, **options: Any) -> str | None:
    link = next(link for link in context.job.links() if link.name == context.stage)
    if link.entry.method.ask is ask_model:
        return put_question(ask_model, link.entry.kind, context, question, options)
    own = link.context(context)
    return put_question(link.entry.method.ask, link.entry.kind, own, question, options)


PIPELINE = Composite(
    PipelineJob,
    _stages,
    Path(__file__).with_name("pipeline.yaml"),
    _ask,
    job_class=job_class,
    schema_class=schema_class,
    final_stage=_final,
    parts=_parts,
)
