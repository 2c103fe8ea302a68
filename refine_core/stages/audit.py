"""The audit as the last stage of a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refine_core.audit.abstaining.certify import SCORES
from refine_core.audit.compare import Side
from refine_core.audit.episodes import LiveRewards
from refine_core.audit.job import READS, AuditedJob
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.groups import group_column
from refine_core.audit.report.curves import read_curves
from refine_core.audit.report.folder import read_verdict, write_audit, write_gains
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Scored
from refine_core.context import Context, Summary
from refine_core.data.overlap import seen_in_training
from refine_core.data.records import Problem, Response, questions_of
from refine_core.data.remarks import kept_remarks, remark
from refine_core.data.sources import Splits
from refine_core.errors import InputError, excerpt
from refine_core.generation.connect import open_model
from refine_core.grading.grader import Grade
from refine_core.judges.judge import Judge
from refine_core.stages.base import Inputs, Stage, is_own_audit
from refine_core.stages.calibration import (
    CALIBRATION_DATA,
    CalibrationRows,
    Unseen,
    store_certificate,
)
from refine_core.stages.data import JobData
from refine_core.stages.hacking import HackingAudit
from refine_core.stages.sampling import check_local

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

Score = Callable[[Response, Grade], Mapping[str, float | None]]
"""A response's score for each of the method's metrics; None where one could not be had."""
Measure = Callable[[Context[Any], "TokenGenerator", ModelAudit], None]
"""Adds the scores that need the model."""


def audit_stage(
    job: AuditedJob,
    data: JobData[Any],
    stages: Sequence[str],
    score: Score | None = None,
    *,
    measure: Measure | None = None,
    live_rewards: LiveRewards | None = None,
    unseen: Unseen | None = None,
) -> Stage[Any]:
    """Audit the model of the last of `stages`, and show the training curves of all of them.

    All ranks sample, probe and score. That model is calibrated on rows that it has not seen.
    """
    calibration = CalibrationRows(job, data, unseen or Unseen())

    def run(context: Context[Any]) -> Summary:
        problems = questions_of(data.splits.eval)
        splits = replace(data.splits, train=[*data.splits.train, *calibration.known.also_trained()])
        trained = [*splits.train, *context.trained_before()]
        hacking = HackingAudit(context, problems, trained, live_rewards)

        def audit_model(stage: str, generator: "TokenGenerator") -> ModelAudit:
            is_final = stage == stages[-1]
            audited = ModelAudit.of_model(
                *(generator, problems, job.audit, job.seed, job.scorer, f"audit of {stage}"),
                live_rewards=hacking.live,
                calibration=calibration.select(context) if is_final else None,
            )
            if not is_final:
                audited.found.explain(SCORES, "only the final model is calibrated")
            audited.found.explain(job.metrics, "no response has a score for it")
            if score:
                _add_scores(audited.rows, score, job)
            hacking.observe(stage, generator, audited)
            if measure:
                measure(context, generator, audited)
            return audited

        hacking.sample_others([*job.audit.baselines, stages[-1]])
        audits = _audit_each(context, stages[-1], audit_model)
        if context.ranks.leads:  # Reward models and judges have the device to themselves by now.
            hacking.report_to(audits[stages[-1]].found)
        _judge(context, audits, _ask_judge)
        summary = report_models(context, stages, audits, problems, splits)
        if context.ranks.leads:
            store_certificate(context, stages[-1], audits[stages[-1]])
        return summary

    return Stage(
        "audit",
        run,
        READS,
        inputs=lambda: data.inputs() | audit_inputs(job, data.splits) | calibration.inputs(),
        dry_run=lambda check: check.audit(questions_of(data.splits.eval)),
        by_content=(CALIBRATION_DATA,),
        calibration=calibration,
    )


def audit_inputs(job: AuditedJob, splits: Splits[Any], uses_grader: bool = True) -> Inputs:
    """Find what would fail or mislead in the audit, before hours of training."""
    group_column(problems := questions_of(splits.eval), job.audit.group_by)
    if seen := sum(seen_in_training(splits.eval, splits.train)):
        remark(f"{seen} of the {len(splits.eval)} rows of data.eval are also in data.train.")
    for problem in job.gates_in_vain():
        remark(problem)
    check_local(job.judge)
    return Inputs(graded={"data.eval": problems} if uses_grader else {})


def _add_scores(rows: Sequence[Scored], score: Score, job: AuditedJob) -> None:
    known = Catalog(job.metrics)
    for row in rows:
        for name, value in (scores := score(row.response, row.grade)).items():
            if name not in job.metrics or not (value is None or known.allows(name, value)):
                raise InputError(
                    f"`method: {job.method}` gave the score {excerpt(value)} for {excerpt(name)}. "
                    "Its job class must list that name in `metrics`, with a `kind` that allows it."
                )
        row.note(**scores)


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
    audited = _audit_each(context, stages[-1], audit_model)
    _judge(context, audited, ask_judge)
    return report_models(context, stages, audited, problems, splits)


def _audit_each(
    context: Context[Any], final: str, audit_model: Callable[[str, "TokenGenerator"], ModelAudit]
) -> dict[str, ModelAudit]:
    from refine_core.models.loading import ModelSpec

    job, settings = context.job, context.job.audit

    def open_and_audit(stage: str) -> ModelAudit:
        spec = ModelSpec.of(job, context.model_of(stage))
        with open_model(spec, settings.batch_size, context.journal(stage)) as generator:
            return audit_model(stage, generator)

    return {name: open_and_audit(name) for name in [*dict.fromkeys(settings.baselines), final]}


def _judge(
    context: Context[Any],
    audited: dict[str, ModelAudit],
    ask_judge: Callable[[Judge, dict[str, ModelAudit]], None],
) -> None:
    job = context.job
    if context.ranks.leads and job.judge:
        how = job.model_dump(include={"precision", "trust_remote_code", "engine"})
        ask_judge(Judge(job.judge, context.workspace.store, how), audited)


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
        reports, trained = {}, [*splits.train, *context.trained_before()]
        for name, each in audited.items():
            each.method = type(job)
            each.mark_overlap(trained, problems)
            each.found.skipped_rows = splits.skipped
            each.found.notes.extend(kept_remarks())
            reports[name] = each.report(f"{job.name} ({name} model)", job.shared_metrics)
        sides = {name: Side(reports[name], audited[name].rows) for name in audited}
        gains = write_gains(context.folder, sides, job.compared([*audited], stages))
        others = (stage.name for stage in context.stages if is_own_audit(stage.name))
        verdicts = [read_verdict(context.workspace, name) for name in others]
        final = replace(reports.pop(last), gains=gains, stage_audits=verdicts)
        for name, report in reports.items():
            write_audit(context.folder / name, replace(report, gates=[]), audited[name])
        before = {name: report.metrics for name, report in reports.items()}
        curves = read_curves(context.workspace.store, map(context.folder_of, stages))
        final = replace(final, baselines=before, curves=curves)
        write_audit(context.folder, final, audited[last])
    return {"problems": len(problems), "responses": len(problems) * job.audit.samples}


def _ask_judge(judge: Judge, audited: dict[str, ModelAudit]) -> None:
    *baselines, final = audited.values()
    for baseline in baselines:
        baseline.ask_judge(judge)
    final.ask_judge(judge, baselines[0] if baselines else None)
    if baselines:
        final.found.notes.append(f"Readability is against the {next(iter(audited))} model.")
