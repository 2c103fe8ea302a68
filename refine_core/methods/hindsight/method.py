"""Chain of Hindsight's stages: one fine-tuning, and the audit."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refine_core.audit.job import READS
from refine_core.context import Context, Summary
from refine_core.errors import InputError
from refine_core.methods.base import Method, ask_model
from refine_core.methods.hindsight import rows
from refine_core.methods.hindsight.settings import NEEDS_CAUSAL, HindsightJob
from refine_core.stages.audit import audit_inputs
from refine_core.stages.base import Inputs, Stage
from refine_core.stages.data import JobData
from refine_core.stages.pairs import load_pairs
from refine_core.storage import recorded
from refine_core.storage.files import json_digest

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun

_TEXT = "hindsight.general_text.data"


def _texts(job: HindsightJob) -> tuple[list[str], list[str]]:
    how = job.hindsight.general_text
    texts = rows.general_text(how, job.seed) if how else ([], [])
    recorded.verify(_TEXT, lambda: json_digest(texts))
    return texts


def _inputs(job: HindsightJob) -> Inputs:
    splits, readers = load_pairs(job)
    for reader in readers:
        reader.warn()
    inputs = JobData(lambda: splits).inputs() | audit_inputs(job, splits)
    if not job.hindsight.general_text:
        return inputs
    texts = _texts(job)
    return inputs | Inputs({_TEXT: json_digest(texts)}, {_TEXT: len(texts[0])})


def _dry_run(job: HindsightJob, dry_run: "DryRun") -> None:
    from refine_core.methods.hindsight.training import check_rows

    dry_run.require_causal(NEEDS_CAUSAL)
    dry_run.require_plain()
    check_rows(job, dry_run.some(load_pairs(job)[0].train), dry_run)


def _train(context: Context[HindsightJob]) -> Summary:
    from refine_core.methods.hindsight.training import train
    from refine_core.models.loading import ModelSpec
    from refine_core.training.setup import Setup

    job = context.job
    if (spec := ModelSpec.of(job, job.model)).is_seq2seq:
        raise InputError(f"{job.model}: {NEEDS_CAUSAL}")
    splits, (reader, _) = load_pairs(job)
    done = train(Setup(context, spec, job.hindsight), splits.train, _texts(job)[0])
    return {"sources": rows.counts_by_source(job, splits.train, reader), **done}


def audit(context: Context[HindsightJob]) -> Summary:
    from refine_core.methods.hindsight.audit import run

    return run.audit(context, load_pairs(context.job)[0], _texts(context.job)[1])


def _stages(job: HindsightJob) -> list[Stage[HindsightJob]]:
    training = Stage(
        "hindsight",
        _train,
        ("data.train", "feedback", "hindsight"),
        settings=job.hindsight,
        inputs=partial(_inputs, job),
        dry_run=partial(_dry_run, job),
        by_content=(_TEXT,),
    )
    return [training, Stage("audit", audit, READS)]


def _ask(
    context: Context[HindsightJob],
    question: str,
    *,
    bad: Annotated[bool, typer.Option("--bad", help="Hindsight: ask for a bad answer.")] = False,
    rounds: Annotated[
        int, typer.Option(min=1, help="Hindsight: answers in all, each to outdo the last.")
    ] = 1,
) -> str:
    from refine_core.methods.hindsight.ask import steer

    return (
        steer(context, question, bad, rounds) if bad or rounds > 1 else ask_model(context, question)
    )


HINDSIGHT = Method(HindsightJob, _stages, Path(__file__).with_name("hindsight.yaml"), _ask)
