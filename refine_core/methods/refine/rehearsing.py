"""ReFIne's rows for `refine check`."""

from refine_core.data.records import Problem
from refine_core.data.sources import Splits
from refine_core.errors import InputError, excerpt
from refine_core.grading import trace
from refine_core.methods.refine import solutions
from refine_core.methods.refine.problems import divide
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.traces import conversation
from refine_core.stages.dry_run import DryRun

_WRITTEN = "(the teacher's)"


def rehearse(job: RefineJob, splits: Splits[Problem], dry_run: DryRun) -> None:
    parts = divide(splits.train, job)
    if job.uses_teacher:
        reply = trace.render(dict.fromkeys(trace.TAGS, _WRITTEN)) if job.six_blocks else _WRITTEN
        rows = dry_run.chat.labelled(conversation(parts.traced[0], reply).messages)
        dry_run.show("sft", rows[0])
        dry_run.tokens["sft"] = min(job.sft.max_length, dry_run.context)
    else:
        _check_solutions(job, dry_run.some([*parts.warmup, *parts.traced]), dry_run)
        for stage, problems, score in (("warmup", parts.warmup, None), ("sft", parts.traced, 10)):
            traces = [
                conversation(problem, solutions.write_trace(problem, job.six_blocks, score))
                for problem in dry_run.some(problems)
            ]
            dry_run.conversations(stage, traces, getattr(job, stage))
    dry_run.sampling("grpo", [*parts.fresh, *parts.traced], job.grpo)
    dry_run.audit(splits.eval)


def _check_solutions(job: RefineJob, problems: list[Problem], dry_run: DryRun) -> None:
    faults = solutions.faults(problems, job.six_blocks, job.scorer)
    if bad := [problem for problem, fault in zip(problems, faults, strict=True) if fault]:
        message = (
            f"data.train: {len(bad):,} of {len(problems):,} solutions checked do not reach their "
            f"gold, and would be dropped, first the one with id {excerpt(bad[0].id)}. "
            "Check both columns."
        )
        if len(bad) == len(problems):
            dry_run.faults.add(InputError(message))
        else:
            dry_run.warnings.append(message)
