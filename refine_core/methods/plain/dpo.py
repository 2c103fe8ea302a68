"""`method: dpo`: train on pairs of a better and a worse answer, then audit."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from refine_core.audit.job import AuditedJob
from refine_core.config.dpo import Dpo
from refine_core.context import Context, Summary
from refine_core.data.records import Preference, Problem
from refine_core.methods.base import Method
from refine_core.stages import implicit_reward, pairs
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage, model_spec
from refine_core.stages.calibration import Unseen
from refine_core.stages.data import JobData

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun


class DpoJob(AuditedJob):
    dpo: Dpo = Dpo()

    metrics: ClassVar = implicit_reward.METRICS

    verdict = staticmethod(implicit_reward.verdict)


def _training(job: DpoJob, data: JobData[Preference]) -> Stage[DpoJob]:
    def run(context: Context[DpoJob]) -> Summary:
        from refine_core.stages.dpo import train_dpo

        return train_dpo(context, model_spec(context, "base"), data.splits.train, context.job.dpo)

    def dry_run(check: "DryRun") -> None:
        from refine_core.stages.dpo import check_pairs

        check_pairs(check, "dpo", data.splits.train, job.dpo)

    reads = ("data.train", "dpo")
    return Stage("dpo", run, reads, settings=job.dpo, inputs=data.inputs, dry_run=dry_run)


def _audit(job: DpoJob, data: JobData[Preference]) -> Stage[Any]:
    def held_out(_: Context[Any]) -> list[Problem]:
        rankings = pairs.rankings_of(data.splits.train)
        return [
            x.problem for x in pairs.hold_out_rankings(rankings, job.dpo.eval_size, job.seed)[1]
        ]

    audit = partial(audit_stage, job, pairs.asked_once(data), ["dpo"], unseen=Unseen(held_out))

    def run(context: Context[DpoJob]) -> Summary:
        measure = implicit_reward.measure_pairs(context, data.splits, "base", "dpo")
        return audit(measure=measure).run(context)

    return replace(audit(), run=run)


def _stages(job: DpoJob) -> list[Stage[Any]]:
    data = pairs.preference_data(job)
    return [_training(job, data), _audit(job, data)]


DPO = Method(DpoJob, _stages, Path(__file__).with_name("dpo.yaml"))
