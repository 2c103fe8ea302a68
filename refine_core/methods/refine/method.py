"""ReFIne's stages: (warm-up,) traces, SFT, GRPO, audit."""

from dataclasses import replace
from typing import TYPE_CHECKING

from refine_core.audit.job import READS
from refine_core.context import Context, Summary
from refine_core.data.layouts.problems import read_problem
from refine_core.data.records import Problem
from refine_core.data.sources import Splits, hold_out, load_splits, prompt_of
from refine_core.errors import InputError
from refine_core.generation.connect import connect, open_model
from refine_core.methods.base import Inputs, Method, ask_model, data_inputs, rewarding_gold
from refine_core.methods.refine import solutions
from refine_core.methods.refine.problems import Parts, divide, for_grpo
from refine_core.methods.refine.reward import TraceReward
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.teacher import Teacher
from refine_core.methods.refine.traces import conversation, read_traces, write_traces
from refine_core.models.names import check_model_name
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Stage
from refine_core.telemetry import meter
from refine_core.telemetry.progress import say, warn

if TYPE_CHECKING:
    from refine_core.models.loading import ModelSpec
    from refine_core.stages.dry_run import DryRun

# These decide how the problems are divided, and so what the first stage sees.
_DIVISION = ("data.train", "variant", "traces.source", "traces.problems", "division")


def _splits(job: RefineJob) -> Splits[Problem]:
    return load_splits(job.data, read_problem, job.seed, scorer=job.scorer)


def _parts(job: RefineJob) -> Parts:
    return divide(_splits(job).train, job)


def _spec(context: Context[RefineJob], stage: str) -> "ModelSpec":
    from refine_core.models.loading import ModelSpec

    return ModelSpec.of(context.job, context.model_of(stage), context.job.six_blocks)


def _inputs(job: RefineJob) -> Inputs:
    splits = _splits(job)
    parts = divide(splits.train, job)
    if job.teacher and job.uses_teacher and not job.teacher.url:
        check_model_name(job.teacher.model)
    # The count of fresh problems follows from GRPO's settings, and moves the others' bounds.
    division = (
        f"{len(parts.warmup)} problems to warm up on, {len(parts.traced)} to trace "
        f"and {len(parts.fresh)} left fresh for grpo.problems"
    )
    used = [*parts.warmup, *parts.traced, *parts.fresh]
    return rewarding_gold(data_inputs(splits, job, division=division), used)


def _rehearse(job: RefineJob, dry_run: "DryRun") -> None:
    from refine_core.methods.refine.rehearsing import rehearse

    dry_run.require_causal("ReFIne ends in GRPO, which needs a causal one. Use such a model.")
    rehearse(job, _splits(job), dry_run)


def _warmup(context: Context[RefineJob]) -> Summary:
    from refine_core.stages.sft import train_sft

    job = context.job
    problems = _parts(job).warmup
    faults = solutions.faults(problems, job.six_blocks, job.scorer)
    sound = [problem for problem, fault in zip(problems, faults, strict=True) if not fault]
    if not sound:
        raise InputError("No warm-up solution reaches its gold answer. Check both columns.")
    if dropped := len(problems) - len(sound):
        warn(f"warmup: {dropped} problems are dropped, as their solution does not reach the gold.")
    traces = [conversation(p, solutions.write_trace(p, job.six_blocks)) for p in sound]
    return {"dropped": dropped, **train_sft(context, _spec(context, "base"), traces, job.warmup)}


def _solution_traces(context: Context[RefineJob]) -> Summary:
    from refine_core.methods.refine.student import solution_traces

    job = context.job
    opened = open_model(_spec(context, "warmup"), job.traces.batch_size, context.journal("student"))
    with opened as student, meter.phase("sample"):
        traces = solution_traces(student, _parts(job).traced, job)
    return write_traces(traces, context)


def _teacher_traces(context: Context[RefineJob]) -> Summary:
    job, parts = context.job, _parts(context.job)
    assert job.teacher
    if parts.filtered_out:
        say(f"traces: {parts.filtered_out} problems are left out by traces.numeric_only")
    how = job.model_dump(include={"precision", "trust_remote_code", "engine"})
    opened = connect(job.teacher, context.journal("teacher"), **how)
    with opened as generator, meter.phase("sample"):
        teacher = Teacher(generator, job.traces, job.seed, job.scorer)
        write = teacher.six_block_traces if job.six_blocks else teacher.plain_traces
        traces = write(parts.traced)
    return {"filtered_out": parts.filtered_out, **write_traces(traces, context)}


def _sft(context: Context[RefineJob]) -> Summary:
    from refine_core.stages.sft import train_sft

    job = context.job
    problems = {problem.id: problem for problem in _parts(job).traced}
    traces = read_traces(context)
    kept = [conversation(problems[t.id], t.response) for t in traces if not t.dropped]
    return train_sft(
        context, _spec(context, "base" if job.uses_teacher else "warmup"), kept, job.sft
    )


def _grpo(context: Context[RefineJob]) -> Summary:
    from refine_core.stages.grpo import train_grpo

    job = context.job
    hard = {trace.id for trace in read_traces(context) if trace.hard}
    parts = _parts(job)
    # SFT has trained on the traced problems, so only fresh ones are unseen.
    fresh, held = hold_out(parts.fresh, job.grpo.eval_size, job.seed, prompt_of)
    problems = for_grpo(replace(parts, fresh=fresh), hard, job.grpo, job.seed)
    reward = TraceReward(job.grpo.rules, job.six_blocks, job.scorer)
    summary = train_grpo(context, _spec(context, "sft"), problems, reward, job.grpo, held)
    return {"hard": sum(problem.id in hard for problem in problems), **summary}


def _audit(context: Context[RefineJob]) -> Summary:
    splits, earlier = _splits(context.job), [stage.name for stage in _stages(context.job)[:-1]]
    return audit_stage(context, earlier, splits.eval, splits)


def _stages(job: RefineJob) -> list[Stage[RefineJob]]:
    if job.uses_teacher:
        served = bool(job.teacher and job.teacher.url)
        reads = (*_DIVISION, "scorer", "traces", "teacher", *(() if served else ("precision",)))
        first = [Stage("traces", _teacher_traces, reads, uses_model=False, distributed=not served)]
    else:
        first = [
            Stage("warmup", _warmup, (*_DIVISION, "scorer", "warmup")),
            Stage("traces", _solution_traces, ("traces",)),
        ]
    return [
        *first,
        Stage("sft", _sft, ("sft",)),
        Stage("grpo", _grpo, ("grpo",)),
        Stage("audit", _audit, READS),
    ]


def _ask(context: Context[RefineJob], question: str) -> str:
    return ask_model(context, question, context.job.six_blocks)


REFINE = Method(RefineJob, _stages, _inputs, _rehearse, _ask)
