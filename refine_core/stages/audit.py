"""The audit as the last stage of a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refine_core.audit.report.curves import read_curves
from refine_core.audit.report.folder import write_audit
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Findings, Scored
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.remarks import kept_remarks
from refine_core.data.sources import Splits
from refine_core.generation.connect import open_model
from refine_core.judges.judge import Judge

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

Extra = Callable[["TokenGenerator", Sequence[Scored], Findings], None]
"""Adds a method's own scores."""


def audit_stage(
    context: Context[Any],
    stages: Sequence[str],
    problems: Sequence[Problem],
    splits: Splits[Any],
    extra: Extra | None = None,
) -> Summary:
    """Audit models that write their answers. All ranks sample, probe and call `extra`."""

    def audit_model(stage: str, generator: "TokenGenerator") -> ModelAudit:
        job, title = context.job, f"audit of {stage}"
        audited = ModelAudit.of_model(generator, problems, job.audit, job.seed, job.scorer, title)
        if extra:
            extra(generator, audited.rows, audited.found)
        return audited

    return audit_models(context, stages, problems, splits, audit_model, _ask_judge)


def audit_models(
    context: Context[Any],
    stages: Sequence[str],
    problems: Sequence[Problem],
    splits: Splits[Any],
    audit_model: Callable[[str, "TokenGenerator"], ModelAudit],
    ask_judge: Callable[[Judge, dict[str, ModelAudit]], None],
) -> Summary:
    """Audit each baseline into a folder of its name, and the model of the last of `stages`.

    All ranks `audit_model`. The first then asks the judge, which by then has the device to itself.
    """
    from refine_core.models.loading import ModelSpec

    job, settings = context.job, context.job.audit
    names = [*dict.fromkeys(settings.baselines), stages[-1]]

    def open_and_audit(stage: str) -> ModelAudit:
        spec = ModelSpec.of(job, context.model_of(stage))
        with open_model(spec, settings.batch_size, context.journal(stage)) as generator:
            return audit_model(stage, generator)

    audited = {name: open_and_audit(name) for name in names}
    if context.ranks.leads and job.judge:
        how = job.model_dump(include={"precision", "trust_remote_code", "engine"})
        ask_judge(Judge(job.judge, context.workspace.store, how), audited)
    return report_models(context, stages, audited, problems, splits)


def report_models(
    context: Context[Any],
    stages: Sequence[str],
    audited: dict[str, ModelAudit],
    problems: Sequence[Problem],
    splits: Splits[Any],
) -> Summary:
    """The last of `audited` is the final model, whose report has the curves of `stages`."""
    job, last = context.job, [*audited][-1]
    if context.ranks.leads:
        reports = {}
        for name, each in audited.items():
            each.mark_overlap(splits.train, problems)
            each.found.skipped_rows = splits.skipped
            each.found.notes.extend(kept_remarks())
            reports[name] = each.report(f"{job.name} ({name} model)")
        final = reports.pop(last)
        for name, report in reports.items():
            write_audit(context.folder / name, replace(report, gates=[]), audited[name])
        before = {name: report.metrics for name, report in reports.items()}
        final = replace(
            final, baselines=before, curves=read_curves(context.workspace.store, stages)
        )
        write_audit(context.folder, final, audited[last])
    return {"problems": len(problems), "responses": len(problems) * job.audit.samples}


def _ask_judge(judge: Judge, audited: dict[str, ModelAudit]) -> None:
    *baselines, final = audited.values()
    for baseline in baselines:
        baseline.ask_judge(judge)
    final.ask_judge(judge, baselines[0] if baselines else None)
    if baselines:
        final.found.notes.append(f"Readability is against the {next(iter(audited))} model.")
