"""ReFIne's stages: (warm-up,) traces, SFT, GRPO, audit."""

import logging
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refine_core.context import Context, Summary
from refine_core.data.records import Conversation, Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError, excerpt
from refine_core.generation.connect import open_model
from refine_core.grading import trace
from refine_core.methods.base import Method
from refine_core.methods.refine import solutions
from refine_core.methods.refine.hints import with_hints
from refine_core.methods.refine.problems import Parts, divide, for_grpo
from refine_core.methods.refine.reward import TraceReward
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.teacher import Teacher
from refine_core.methods.refine.traces import conversation, read_traces, write_traces
from refine_core.models.names import check_model_name
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Inputs, Stage, model_spec
from refine_core.stages.builders import grpo_stage, sft_stage
from refine_core.stages.calibration import Unseen
from refine_core.stages.data import JobData, Rows, Selection
from refine_core.stages.sampling import open_teacher
from refine_core.telemetry import meter

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun

logger = logging.getLogger(__name__)

# These decide how the problems are divided, and so what the first stage sees.
_DIVISION = ("data.train", "variant", "traces.source", "traces.problems", "division", "scorer")
_WRITTEN = "(the teacher's)"


class _Recipe:
    """Each stage takes its part of one division of the problems."""

    def __init__(self, job: RefineJob) -> None:
        self.job, self.data = job, JobData.problems(job)

    @cached_property
    def parts(self) -> Parts:
        splits = self.data.splits
        if row := next((p for p in (*splits.train, *splits.eval) if p.tools), None):
            raise InputError(
                f"The row {excerpt(row.id)} has tools, which a six-block trace cannot call. Use "
                "`method: grpo`, or name the column in the source's ignore_columns."
            )
        return divide(splits.train, self.job)

    def stages(self) -> list[Stage[Any]]:
        job, stages = self.job, list[Stage[Any]]()
        if job.uses_teacher:
            is_local = not (job.teacher and job.teacher.url)
            reads = (*_DIVISION, "traces", "teacher", *["precision"] * is_local)
            traces = Stage(
                "traces", self.teacher_traces, reads, uses_model=False, distributed=is_local
            )
        else:
            warmup = sft_stage("warmup", job.warmup, Rows(self.warmup_rows, reads=_DIVISION))
            stages.append(replace(warmup, dry_run=self.dry_run))
            traces = Stage("traces", self.student_traces, ("traces",))
        problems = Rows(self.grpo_rows, preview=lambda: [*self.parts.fresh, *self.parts.traced])
        reward = TraceReward(job.grpo.rules, job.six_blocks, job.scorer)
        start = "base" if job.uses_teacher else "warmup"
        stages += [
            replace(traces, inputs=self.inputs, ignores=("traces.batch_size",)),
            replace(sft_stage("sft", job.sft, Rows(self.sft_rows), start), dry_run=self.dry_run),
            grpo_stage("grpo", job.grpo, problems, "sft", reward),
        ]
        names = [stage.name for stage in stages]
        return [*stages, audit_stage(job, self.data, names, unseen=Unseen(self.unseen_rows))]

    def inputs(self) -> Inputs:
        parts = self.parts
        if (teacher := self.job.teacher) and self.job.uses_teacher and not teacher.url:
            check_model_name(teacher.model)
        # The count of fresh problems follows from GRPO's settings, and moves the others' bounds.
        division = (
            f"{len(parts.warmup)} problems to warm up on, {len(parts.traced)} to trace "
            f"and {len(parts.fresh)} left fresh for grpo.problems"
        )
        graded = {"data.train": [*parts.warmup, *parts.traced, *parts.fresh]}
        return self.data.inputs() | Inputs(
            {"division": division}, {}, {**graded}, learns_from_gold=True
        )

    def warmup_rows(self, _: Context[RefineJob]) -> Selection[Conversation]:
        job, problems = self.job, self.parts.warmup
        faults = solutions.faults(problems, job.six_blocks, job.scorer)
        sound = [problem for problem, fault in zip(problems, faults, strict=True) if not fault]
        if not sound:
            raise InputError("No warm-up solution reaches its gold answer. Check both columns.")
        if dropped := len(problems) - len(sound):
            logger.warning(
                f"warmup: {dropped} problems are dropped, "
                "as their solution does not reach the gold."
            )
        traces = [conversation(p, solutions.write_trace(p, job.six_blocks)) for p in sound]
        return Selection(traces, summary={"dropped": dropped})

    def student_traces(self, context: Context[RefineJob]) -> Summary:
        from refine_core.methods.refine.student import solution_traces, solved_with_hints

        spec, size = model_spec(context, "warmup"), self.job.traces.batch_size
        with open_model(spec, size, context.journal("student")) as student, meter.phase("sample"):
            traces = solution_traces(student, self.parts.traced, self.job)
            retry = partial(solved_with_hints, student, self.job)
            traces = with_hints(traces, self.parts.traced, self.job, retry)
        return write_traces(traces, context)

    def teacher_traces(self, context: Context[RefineJob]) -> Summary:
        job, parts = self.job, self.parts
        assert job.teacher
        if parts.filtered_out:
            logger.info(
                f"traces: {parts.filtered_out} problems are left out by traces.numeric_only"
            )
        with open_teacher(context, job.teacher) as generator:
            teacher = Teacher(generator, job.traces, job.seed, job.scorer)
            write = teacher.six_block_traces if job.six_blocks else teacher.plain_traces
            traces = with_hints(write(parts.traced), parts.traced, job, teacher.solved_with_hints)
        return {"filtered_out": parts.filtered_out, **write_traces(traces, context)}

    def sft_rows(self, context: Context[RefineJob]) -> list[Conversation]:
        problems = {problem.id: problem for problem in self.parts.traced}
        return [
            conversation(replace(problems[t.id], question=t.question), t.response)
            for t in read_traces(context)
            if not t.dropped
        ]

    def grpo_rows(self, context: Context[RefineJob]) -> Selection[Problem]:
        job, hard = self.job, {trace.id for trace in read_traces(context) if trace.hard}
        # SFT has trained on the traced problems, so only fresh ones are unseen.
        fresh, held = hold_out(self.parts.fresh, job.grpo.eval_size, job.seed, prompt_of)
        problems = for_grpo(replace(self.parts, fresh=fresh), hard, job.grpo, job.seed)
        return Selection(problems, held, {"hard": sum(problem.id in hard for problem in problems)})

    def unseen_rows(self, context: Context[RefineJob]) -> list[Problem]:
        trained = {problem.question for problem in self.grpo_rows(context).rows}
        return [problem for problem in self.parts.fresh if problem.question not in trained]

    def dry_run(self, check: "DryRun") -> None:
        """Of both supervised stages. The solutions stand for the traces that are yet to come."""
        check.require_causal("ReFIne ends in GRPO, which needs a causal one. Use such a model.")
        job, parts = self.job, self.parts
        if job.uses_teacher:
            reply = (
                trace.render(dict.fromkeys(trace.TAGS, _WRITTEN)) if job.six_blocks else _WRITTEN
            )
            check.show("sft", check.chat.labelled(conversation(parts.traced[0], reply).messages)[0])
            check.tokens["sft"] = min(job.sft.max_length, check.context)
            return
        _check_solutions(job, check.some([*parts.warmup, *parts.traced]), check)
        for stage, problems, score in (("warmup", parts.warmup, None), ("sft", parts.traced, 10)):
            traces = [
                conversation(problem, solutions.write_trace(problem, job.six_blocks, score))
                for problem in check.some(problems)
            ]
            check.conversations(stage, traces, getattr(job, stage))


def _check_solutions(job: RefineJob, problems: list[Problem], check: "DryRun") -> None:
    faults = solutions.faults(problems, job.six_blocks, job.scorer)
    if bad := [problem for problem, fault in zip(problems, faults, strict=True) if fault]:
        message = (
            f"data.train: {len(bad):,} of {len(problems):,} solutions checked do not reach their "
            f"gold, and would be dropped, first the one with id {excerpt(bad[0].id)}. "
            "Check both columns."
        )
        if len(bad) == len(problems):
            check.faults.add(InputError(message))
        else:
            check.warnings.append(message)


REFINE = Method(
    RefineJob, lambda job: _Recipe(job).stages(), Path(__file__).with_name("refine.yaml")
)
