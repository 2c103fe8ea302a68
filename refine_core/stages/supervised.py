"""Supervised training on rows of named targets, which SFT and the methods' own stages share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from refine_core.context import Summary
from refine_core.generation.generator import Sampling, split_reasoning
from refine_core.grading.trace import whole_text
from refine_core.models.fast.packing import can_pack
from refine_core.models.loading import context_length, device
from refine_core.models.logprobs import aux_loss_weight, in_fp32, label_logprobs
from refine_core.training.algorithms.supervised import (
    REPLY,
    Row,
    Supervised,
    count_labels,
    targets_by_name,
)
from refine_core.training.evaluation import Evaluation, Evaluator
from refine_core.training.setup import Setup
from refine_core.training.sources.base import Batch, BatchSource, Update, by_length
from refine_core.training.trainer import train

RowsOf = Callable[[int], tuple[Sequence[Row], Mapping[str, float | None]]]
"""From a step to its rows, alike on all ranks, and any metrics of how they were made."""


@dataclass(frozen=True)
class SamplePrompt:
    """A held-out prompt whose answer goes into samples.jsonl, after its `fields`."""

    ids: list[int]
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Validation:
    rows: Sequence[Row]
    prompts: Sequence[SamplePrompt] = ()
    max_tokens: int = 1
    """Of their answers."""
    checks: Collection[int] = ()
    keep_best: bool = False


@dataclass
class _RowSource(BatchSource[Row]):
    steps: int
    rows_of: RowsOf
    micro_batch: int

    def next_batch(self, step: int) -> Batch[Row]:
        rows, metrics = self.rows_of(step)
        return Batch([Update(by_length(rows, self.micro_batch), count_labels(rows))], metrics)


def train_supervised(
    setup: Setup,
    steps: int,
    rows_of: RowsOf,
    weights: Mapping[str, float],
    held: Validation,
    dropout: bool = False,
) -> Summary:
    """Train, and export to the stage's `model/`. `weights` has one for each name of a target."""
    setup.prepare([1] * steps, dropout)
    algorithm = Supervised(weights)
    if REPLY in weights:
        # On a CPU's fast path, another pass over the vocabulary would be felt.
        logs_entropy = device().type != "cpu" or not can_pack(setup.model)
        algorithm = Supervised(weights, aux_loss_weight(setup.model), logs_entropy)
    evaluator = Evaluator(lambda _: _evaluate(setup, weights, held), held.checks, held.keep_best)
    source = _RowSource(steps, rows_of, setup.micro_batch)
    return train(setup, source, algorithm, evaluator if held.rows else None)


def _evaluate(setup: Setup, weights: Mapping[str, float], held: Validation) -> Evaluation:
    losses = {}
    with setup.inference() as model:
        with nullcontext() if setup.context.job.deepspeed else in_fp32(model):
            for name, rows in targets_by_name(held.rows, weights).items():
                logprobs = setup.rank_group.split(partial(label_logprobs, model), rows)
                losses[name] = -fmean(logprob for row in logprobs for logprob in row)
        samples = sample_answers(setup, held)
    total = sum(weights[name] * loss for name, loss in losses.items())
    parts = {f"loss/{name}": loss for name, loss in losses.items() if name != REPLY}
    return Evaluation({"loss": total} | parts, samples, -total)


def sample_answers(setup: Setup, held: Validation) -> list[dict[str, Any]]:
    chat, limit = setup.chat, context_length(setup.model.config)
    shown = [each for each in held.prompts if len(each.ids) < limit]
    generator, greedy = setup.generator(setup.micro_batch), Sampling(held.max_tokens, 0)
    prompts = [each.ids for each in shown]
    answers = setup.rank_group.split(lambda part: generator.sample(part, greedy), prompts)
    replies = (chat.reply(chat.decode(p), a.content) for p, a in zip(prompts, answers, strict=True))
    return [
        {**each.fields, "response": whole_text(*split_reasoning(reply)).strip()}
        for each, reply in zip(shown, replies, strict=True)
    ]
