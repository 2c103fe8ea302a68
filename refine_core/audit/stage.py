"""The audit as the last stage of a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refine_core.audit.curves import read_curves
from refine_core.audit.folder import write_audit
from refine_core.audit.run import Examination, respond
from refine_core.audit.scored import Findings, Scored
from refine_core.data.overlap import Asked
from refine_core.data.records import Problem
from refine_core.inference.connect import open_model
from refine_core.judges.judge import Judge
from refine_core.stages import Context, Summary

if TYPE_CHECKING:
    from refine_core.inference.local import OwnGenerator

Extra = Callable[["OwnGenerator", Sequence[Scored], Findings], None]
"""Adds a method's own scores."""


def audit_stage(
    context: Context[Any],
    stages: Sequence[str],
    problems: Sequence[Problem],
    trained: Sequence[Asked],
    extra: Extra | None = None,
) -> Summary:
    """Audit each baseline into a folder of its name, and the model of the last of `stages`.

    All ranks sample, probe and call `extra`. The first then asks the judge, which by then has the
    device to itself.
    """
    job, settings = context.job, context.job.audit
    names = [*dict.fromkeys(settings.baselines), stages[-1]]
    examined = {name: _examine(context, name, problems, extra) for name in names}
    if context.ranks.leads:
        *baselines, final = names
        if job.judge:
            how = job.model_dump(include={"precision", "trust_remote_code", "engine"})
            judge = Judge(job.judge, context.workspace.store, how)
            for name in baselines:
                examined[name].ask_judge(judge)
            examined[final].ask_judge(judge, examined[names[0]] if baselines else None)
            if baselines:
                examined[final].found.notes.append(f"Readability is against the {names[0]} model.")
        before = {}
        for name in baselines:
            report = replace(examined[name].report(f"{job.name} ({name} model)"), gates=[])
            write_audit(context.folder / name, report, examined[name])
            before[name] = report.metrics
        examined[final].mark_overlap(trained, problems)
        report = examined[final].report(f"{job.name} ({final} model)")
        curves = read_curves(context.workspace.store, stages)
        write_audit(
            context.folder, replace(report, baselines=before, curves=curves), examined[final]
        )
    return {"problems": len(problems), "responses": len(problems) * settings.samples}


def _examine(
    context: Context[Any], stage: str, problems: Sequence[Problem], extra: Extra | None
) -> Examination:
    from refine_core.inference.models import ModelSpec

    job = context.job
    spec = ModelSpec.of(job, context.model_of(stage))
    with open_model(spec, job.audit.batch_size, context.journal(stage)) as generator:
        responses = respond(generator, problems, job.audit, job.seed, f"audit of {stage}")
        examined = Examination.of(responses, job.audit, job.seed)
        examined.probe(generator, problems)
        if extra:
            extra(generator, examined.rows, examined.found)
    return examined
