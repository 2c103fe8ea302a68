"""Crystal's stages: knowledge, imitation, PPO, (Direct QA,) audit."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from refine_core.audit.job import READS
from refine_core.config.training import Training
from refine_core.context import Context, Summary
from refine_core.data.layouts.problems import read_choices
from refine_core.data.records import Choices
from refine_core.data.remarks import remark
from refine_core.data.sources import Splits, hold_out, load_splits, prompt_of, sample, source_of
from refine_core.errors import InputError, excerpt
from refine_core.methods.base import Method
from refine_core.methods.crystal.knowledge import ask_teacher, read_silver, write_knowledge
from refine_core.methods.crystal.settings import CrystalJob
from refine_core.models.names import check_model_name
from refine_core.stages.audit import audit_inputs, audit_models
from refine_core.stages.base import Inputs, Stage, model_spec
from refine_core.stages.data import JobData
from refine_core.stages.sampling import open_teacher

if TYPE_CHECKING:
    from refine_core.models.loading import ModelSpec
    from refine_core.stages.dry_run import DryRun


def _splits(job: CrystalJob) -> Splits[Choices]:
    return load_splits(job.data, read_choices, job.seed)


def _inputs(job: CrystalJob) -> Inputs:
    data = JobData(partial(_splits, job))
    splits = data.splits
    if job.teacher and job.uses_teacher and not job.teacher.url:
        check_model_name(job.teacher.model)
    if not job.uses_teacher and not any(question.knowledge for question in splits.train):
        raise InputError(
            "No row of data.train has knowledge. Add `teacher: {model: NAME}` to the job, or name "
            "a column of facts with `columns: {knowledge: NAME}` beside the source's `path`."
        )
    for key, questions in (("data.train", splits.train), ("data.eval", splits.eval)):
        if ids := list(dict.fromkeys(q.id for q in questions if q.merged)):
            remark(
                f"{key}: {len(ids)} rows repeat a choice, which counts once: {excerpt(ids, 300)}."
            )
    # They tell which data sets are seen, and a lone source's is in none of its rows.
    names = [[source.name for source in own or []] for own in (job.data.train, job.data.eval)]
    own = Inputs({"audit.list of source names": json.dumps(names)})
    # A gold is one of the choices, or its row is bad.
    return data.inputs() | own | audit_inputs(job, splits, uses_grader=False)


def _dry_run(job: CrystalJob, dry_run: "DryRun") -> None:
    from refine_core.methods.crystal.prompts import Prompts

    dry_run.require_plain()
    questions, limit = dry_run.some(_splits(job).train), job.max_question_tokens
    prompts = Prompts(dry_run.chat, limit)
    cut, key = prompts.count_shortened(questions), "max_question_tokens"
    dry_run.share("imitation", "questions", cut, len(questions), "shortened", key, limit)
    shown = "(the teacher's statement)" if job.uses_teacher else ""
    rows = [prompts.answered(q, shown or next(iter(q.knowledge), "")) for q in questions]
    dry_run.sequences("imitation", rows, f"Lower {key}.")
    dry_run.tokens |= dict.fromkeys(("ppo", "direct"), max(len(ids) for ids, _ in rows))


def _knowledge(context: Context[CrystalJob]) -> Summary:
    job = context.job
    questions = list({str(question.id): question for question in _splits(job).train}.values())
    statements: Sequence[Sequence[str]] = [question.knowledge for question in questions]
    if job.teacher and job.uses_teacher:
        with open_teacher(context, job.teacher) as teacher:
            statements = ask_teacher(teacher, questions, job)
    return write_knowledge(context, questions, statements)


def divide(
    questions: Sequence[Choices], aside: int, used: int, seed: int
) -> tuple[list[Choices], list[Choices]]:
    """Return those to train on, and `used` of the ones that are set `aside`.

    Each data set gives an equal share, if it can, since each counts alike in the mean accuracy.
    """
    sets: dict[str | None, list[Choices]] = {}
    for question in questions:
        sets.setdefault(source_of(question), []).append(question)
    parts = [
        hold_out(own, math.ceil(aside / len(sets)), seed, prompt_of)[1] for own in sets.values()
    ]
    prompts = {prompt_of(question) for part in parts for question in part}
    held = [q for part in parts for q in sample(part, math.ceil(used / len(sets)), seed)]
    return [question for question in questions if prompt_of(question) not in prompts], held


def _given(
    context: Context[CrystalJob], start: str, how: Training
) -> tuple["ModelSpec", list[Choices], list[Choices]]:
    """A stage's model, its questions, and held-out ones that no stage trains on."""
    job = context.job
    train, held = divide(_splits(job).train, job.imitation.eval_size, how.eval_size, job.seed)
    return model_spec(context, start), train, held


def _imitation(context: Context[CrystalJob]) -> Summary:
    from refine_core.methods.crystal.imitation import train_imitation

    given = _given(context, "base", context.job.imitation)
    return train_imitation(context, *given, read_silver(context))


def _ppo(context: Context[CrystalJob]) -> Summary:
    from refine_core.methods.crystal.feedback import train_feedback

    return train_feedback(context, *_given(context, "imitation", context.job.ppo))


def _direct(context: Context[CrystalJob]) -> Summary:
    from refine_core.methods.crystal.imitation import train_direct

    given = _given(context, "base", context.job.direct)
    return train_direct(context, *given, read_silver(context))


def _audit(context: Context[CrystalJob]) -> Summary:
    from refine_core.methods.crystal.audit import audit_model, judge_support

    job, splits = context.job, _splits(context.job)
    return audit_models(
        context,
        ["imitation", "ppo"],
        [question.last_question() for question in splits.eval],
        splits,
        lambda stage, generator: audit_model(job, stage, generator, splits.eval),
        judge_support,
    )


def _stages(job: CrystalJob) -> list[Stage[CrystalJob]]:
    is_local = bool(job.teacher and job.uses_teacher and not job.teacher.url)
    reads = ("data.train", "knowledge", "teacher", *(("precision",) if is_local else ()))
    trained = partial(Stage, dry_run=partial(_dry_run, job))
    limits = ("max_question_tokens", "max_knowledge_tokens")
    direct = trained("direct", _direct, ("direct",), settings=job.direct)
    return [
        Stage("knowledge", _knowledge, reads, False, is_local, inputs=partial(_inputs, job)),
        trained("imitation", _imitation, ("imitation", *limits), settings=job.imitation),
        trained("ppo", _ppo, ("ppo",), settings=job.ppo),
        *[direct] * ("direct" in job.audit.baselines),
        Stage("audit", _audit, READS),
    ]


def _ask(context: Context[CrystalJob], question: str) -> str:
    from refine_core.methods.crystal.audit import answer

    return answer(context.job, context.model_of("ppo"), question)


_STARTER = Path(__file__).with_name("crystal.yaml")
CRYSTAL = Method(CrystalJob, _stages, _STARTER, _ask, model_stage="ppo", needs_own_audit=True)
