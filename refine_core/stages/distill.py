"""On-policy distillation: the student writes, and the teacher says how likely each token was."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from refine_core.config.distill import Distill
from refine_core.config.environment import SERVER_PATIENCE, seconds
from refine_core.config.job import Endpoint, Job
from refine_core.context import Context, Summary
from refine_core.data.records import Conversation, Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError, StoppedError, TransientError
from refine_core.generation.chat import Chat
from refine_core.models.labels import label_count
from refine_core.models.loading import ModelSpec, context_length
from refine_core.models.logprobs import aux_loss_weight
from refine_core.retries import retry
from refine_core.rollouts.teacher import Completed, LocalTeacher, Teacher, teacher_of
from refine_core.stages.sft import make_examples
from refine_core.telemetry import life
from refine_core.training.algorithms.distill import (
    DistillLoss,
    Divergence,
    ExactDivergence,
    SampledDivergence,
)
from refine_core.training.evaluation import Evaluator
from refine_core.training.setup import Setup
from refine_core.training.sources.distill import DistillSource
from refine_core.training.trainer import train

NEEDS_CAUSAL = "On-policy distillation needs a causal one. Use such a model, or `mode: answers`."


def train_distill(
    context: Context[Any],
    spec: ModelSpec,
    problems: Sequence[Problem],
    endpoint: Endpoint,
    settings: Distill,
    answers: Sequence[Conversation] = (),
) -> Summary:
    """Train, and export to the stage's `model/`. `answers` are the teacher's, for `lmbda` < 1."""
    if spec.is_seq2seq:
        raise InputError(f"model: {context.job.model} is an encoder-decoder model. {NEEDS_CAUSAL}")
    setup = Setup(context, spec, settings)
    teacher = await_teacher(context.job, endpoint, setup.chat)
    problems, held = hold_out(problems, settings.eval_size, context.job.seed, prompt_of)
    written, counts = _written(setup, settings, answers, held)
    setup.require_same(len(problems) + len(written))
    steps = settings.steps_for(len(problems), settings.batch_size)
    setup.prepare([1] * steps)
    divergence: Divergence | None = None
    if isinstance(teacher, LocalTeacher):
        model = setup.backend.frozen(teacher.load)
        with spec.autocast():
            divergence = ExactDivergence(teacher, model, settings.beta, settings.temperature)
    source = DistillSource(setup, settings, steps, problems, held, teacher, written)
    is_inexact = not source.collector.engine.is_exact
    divergence = divergence or SampledDivergence(is_inexact)
    algorithm = DistillLoss(divergence, is_inexact, aux_loss_weight(setup.model))
    evaluator = Evaluator(partial(source.evaluate_with, divergence)) if held else None
    try:
        result = train(setup, source, algorithm, evaluator)
    except StoppedError as stop:
        raise source.outage or stop from None
    return {"problems": len(problems), "held_out": len(held), **counts, **result}


@life.own_limit()
def await_teacher(job: Job, endpoint: Endpoint, student: Chat) -> Teacher:
    """Its server may still be loading."""
    patience = seconds(SERVER_PATIENCE) if endpoint.url else 0
    return retry(partial(teacher_of, job, endpoint, student), TransientError, patience)


def _written(
    setup: Setup, how: Distill, answers: Sequence[Conversation], held: Sequence[Problem]
) -> tuple[list[Completed], Summary]:
    """The answers to the prompts that are not held out, in the student's tokens."""
    if not how.needs_answers:
        return [], {}
    stage, aside = setup.context.stage, {*map(prompt_of, held)}
    if not (answers := [each for each in answers if prompt_of(each) not in aside]):
        raise InputError(
            f"{stage}: the teacher's only answers are to held-out prompts. Add rows, or set "
            f"{stage}.eval_size to 0."
        )
    limits = how.as_sft(context_length(setup.spec.config))
    examples, too_long = make_examples(answers, setup.chat, limits, stage)
    rows = []
    for each in examples:
        start = len(each.ids) - label_count((each.ids, each.labels))
        rows.append(
            Completed(each.source.last_question().prompt, each.ids[:start], each.ids[start:])
        )
    return rows, {"answers": len(rows), **too_long}
