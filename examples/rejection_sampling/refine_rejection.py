"""Rejection sampling: sample answers, keep the right ones, and fine-tune on them."""

import json
import re
from functools import partial
from typing import ClassVar

from pydantic import Field

import refine_core as refine


class Sampling(refine.Settings):
    samples: int = Field(default=8, ge=1, description="Answers to sample for each problem.")
    max_tokens: int = Field(default=256, ge=1, description="Tokens of an answer.")
    temperature: float = Field(default=0.8, gt=0, description="Of sampling.")


class RejectionJob(refine.AuditedJob):
    sample: Sampling = Sampling()
    sft: refine.Sft = refine.Sft()

    metrics: ClassVar = {
        "worked_rate": refine.MetricSpec("Responses that show a calculation", better=1)
    }


def sample(data, context):
    answers = refine.sample_responses(context, data.splits.train, **dict(context.job.sample))
    right = {(r.id, r.response): r for r, grade in answers if grade.verdict == "correct"}
    if not right:
        raise refine.InputError("No sampled answer is right. Raise sample.samples.")
    if context.ranks.leads:
        chats = [[*r.prompt, {"role": "assistant", "content": r.response}] for r in right.values()]
        (context.folder / "kept.json").write_text(json.dumps(chats))
    return {"sampled": len(answers), "kept": len(right)}


def kept(context):
    chats = json.loads(context.result_of("sample", "kept.json").read_text())
    return [refine.Conversation(number, tuple(turns)) for number, turns in enumerate(chats)]


def score(response, grade):
    """Keeping only right answers also rewards lucky guesses, which this would show."""
    return {"worked_rate": bool(re.search(r"\d *[-+*/×÷] *\d+ *=", response.response))}


def stages(job):
    data = refine.JobData.problems(job)
    return [
        refine.Stage("sample", partial(sample, data), reads=("data.train", "scorer", "sample")),
        refine.sft_stage("sft", job.sft, refine.Rows(kept)),
        refine.audit_stage(job, data, ["sft"], score),
    ]


STARTER = """
sample: {samples: 4, max_tokens: 128}
sft: {learning_rate: 2e-4, batch_size: 8, lora: {r: 16}}
audit: {max_tokens: 128, temperature: 0, baselines: [base], gates: []}
"""
METHOD = refine.Method(RejectionJob, stages, STARTER)
