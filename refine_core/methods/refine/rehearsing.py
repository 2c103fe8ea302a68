"""ReFIne's rows for `refine check`."""

from refine_core.data.records import Problem
from refine_core.data.sources import Splits
from refine_core.errors import InputError, excerpt
from refine_core.grading import trace
from refine_core.methods.refine import solutions
from refine_core.methods.refine.problems import divide
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.traces import conversation
from refine_core.training.rehearsal import Rehearsal

_WRITTEN = "(the teacher's)"


def rehearse(job: RefineJob, splits: Splits[Problem], rehearsal: Rehearsal) -> None:
    parts = divide(splits.train, job)
    if job.uses_teacher:
        reply = trace.render(dict.fromkeys(trace.TAGS, _WRITTEN)) if job.six_blocks else _WRITTEN
        rows = rehearsal.chat.labelled(conversation(parts.traced[0], reply).messages)
        rehearsal.show("sft", rows[0])
        rehearsal.tokens["sft"] = min(job.sft.max_length, rehearsal.context)
    else:
        _check_solutions(job, rehearsal.some([*parts.warmup, *parts.traced]), rehearsal)
        for stage, problems, score in (("warmup", parts.warmup, None), ("sft", parts.traced, 10)):
            traces = [
                conversation(problem, solutions.write_trace(problem, job.six_blocks, score))
                for problem in rehearsal.some(problems)
            ]
            rehearsal.conversations(stage, traces, getattr(job, stage))
    rehearsal.sampling("grpo", [*parts.fresh, *parts.traced], job.grpo)
    rehearsal.audit(splits.eval)


def _check_solutions(job: RefineJob, problems: list[Problem], rehearsal: Rehearsal) -> None:
    faults = solutions.faults(problems, job.six_blocks, job.scorer)
    if bad := [problem for problem, fault in zip(problems, faults, strict=True) if fault]:
        message = (
            f"data.train: {len(bad):,} of {len(problems):,} solutions checked do not reach their "
            f"gold, and would be dropped, first the one with id {excerpt(bad[0].id)}. "
            "Check both columns."
        )
        if len(bad) == len(problems):
            rehearsal.faults.add(InputError(message))
        else:
            rehearsal.warnings.append(message)
