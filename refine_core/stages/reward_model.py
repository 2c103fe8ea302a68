"""Training a reward model on pairs of a better and a worse answer."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, cast

import torch

from refine_core.config.reward_model import MARGIN, RewardTraining
from refine_core.context import Context, Summary
from refine_core.data.records import Preference
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.generation.generator import split_reasoning
from refine_core.models.classifier import reads_prompts_once, require_scorable, up_to_score
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec
from refine_core.models.reward_model import render, score_rows
from refine_core.stages.dry_run import DryRun
from refine_core.stages.pairs import Ranking, by_prompt, hold_out_rankings, rankings_of
from refine_core.stages.sft import warn_of_length
from refine_core.telemetry.progress import Progress
from refine_core.training.algorithms.bradley_terry import PAIRS, BradleyTerry, Pair, sides_of
from refine_core.training.evaluation import Evaluation, Evaluator
from refine_core.training.setup import Setup
from refine_core.training.sources.base import (
    Batch,
    BatchSource,
    Update,
    by_length,
    chunks,
    grouped_batches,
)
from refine_core.training.trainer import train

logger = logging.getLogger(__name__)

_TOO_LONG, _ALIKE, _UNREAD = "dropped_too_long", "dropped_same_tokens", "reasoning_removed"
_BLIND = {
    _UNREAD: "the chat template removes the reasoning of {count} answers{of}, so the model "
    "cannot judge it",
    _ALIKE: "{count} pairs{of} are left out, as the chat template makes their two sides the same",
}
_KEEPING = "Set chat_template to one that keeps all of an answer, such as chatml."


@dataclass(frozen=True)
class _Prompt(Ranking):
    """Its `pairs` are those that are not too long, and whose sides differ as tokens."""

    rows: list[Pair]


@dataclass
class _PairSource(BatchSource[Pair]):
    steps: int
    batches: Sequence[Sequence[Pair]]
    setup: Setup

    def next_batch(self, step: int) -> Batch[Pair]:
        # Neighbours share a prompt, and often an answer. With padding, like lengths save more.
        split = chunks if reads_prompts_once(self.setup.model) else by_length
        pairs = self.batches[step]
        return Batch([Update(split(pairs, self.setup.micro_batch), {PAIRS: len(pairs)})])


def train_reward_model(
    context: Context[Any], spec: ModelSpec, records: Sequence[Preference], settings: RewardTraining
) -> Summary:
    """Train, and export to the stage's `model/`."""
    require_scorable(spec)
    setup, seed, stage = Setup(context, spec, settings, True), context.job.seed, context.stage
    every, counts, fix = _tokenised(records, setup.chat, settings, stage)
    warn_of_length(stage, "pairs", Counter({_TOO_LONG: counts[_TOO_LONG]}), fix)
    for warning in _on_template(stage, counts):
        logger.warning(warning)
    split = hold_out_rankings(every, settings.eval_size, seed)
    kept, held = (cast("list[_Prompt]", part) for part in split)
    groups, size = [each.rows for each in kept], settings.batch_size
    setup.require_same(pairs := sum(map(len, groups)))
    steps = settings.steps_for(pairs, size)
    batches = grouped_batches(groups, steps, size, seed)
    setup.prepare([1] * steps)
    algorithm = BradleyTerry(settings.center_rewards_coefficient or 0.0)
    evaluator = Evaluator(lambda _: _evaluate(setup, algorithm, held)) if held else None
    return {
        "prompts": len(kept),
        "pairs": pairs,
        "held_out": len(held),
        **+counts,
        **train(setup, _PairSource(steps, batches, setup), algorithm, evaluator),
    }


def check_rows(
    check: DryRun, stage: str, records: Sequence[Preference], settings: RewardTraining
) -> None:
    """The dry run. The row that it shows has its loss on the token that is scored."""
    require_scorable(check.spec)
    check.chat.add_end_token()
    groups = check.some(every := by_prompt(records))
    longest = max(every, key=lambda own: max(len(str((r.prompt, r.answers))) for r in own))
    some = [record for own in groups + [longest] * (longest not in groups) for record in own]
    prompts, counts, _ = _tokenised(some, check.chat, settings, stage)
    if stage in check.open:
        check.warnings += _on_template(stage, counts, " checked")
    sides = [side["input_ids"] for each in prompts for side in sides_of(each.rows)]
    key, total = f"{stage}.max_length", counts[_TOO_LONG] + counts[_ALIKE] + len(sides) // 2
    check.share(stage, "pairs", counts[_TOO_LONG], total, "dropped", key, settings.max_length)
    scored = (up_to_score(ids, check.chat.tokenizer.pad_token_id) for ids in sides)
    rows = [continued(ids[:-1], ids[-1:]) for ids in scored]
    check.sequences(stage, rows, f"Lower {key} to {check.context}.")
    if stage in check.tokens:
        last = check.chat.decode(rows[0][0][-1:])
        check.lines.append(f"{stage}: a conversation is scored at one token, its last {last!r}")
        check.tokens[stage] *= 2  # For the estimate of memory, in which a row is a pair.


def _on_template(stage: str, counts: Counter[str], of: str = "") -> list[str]:
    found = (
        text.format(count=counts[name], of=of) for name, text in _BLIND.items() if counts[name]
    )
    return [f"{stage}: {text}. {_KEEPING}" for text in found]


def _loses_reasoning(answer: str, rendered: str) -> bool:
    reasoning = split_reasoning(answer)[1]
    return reasoning is not None and reasoning not in rendered


def _tokenised(
    records: Sequence[Preference], chat: Chat, settings: RewardTraining, stage: str
) -> tuple[list[_Prompt], Counter[str], str]:
    """Return the prompts that keep a pair, the counts of what is lost, and the fix for length."""
    rankings, limit = rankings_of(records), settings.max_length
    prompts, counts, longest = [], Counter[str](), 0
    with Progress(f"{stage} prompts tokenised", len(rankings), is_setup=True) as progress:
        for ranking, own in zip(rankings, by_prompt(records), strict=True):
            texts = [render(chat.tokenizer, ranking.problem.prompt, x) for x in ranking.answers]
            counts[_UNREAD] += sum(map(_loses_reasoning, ranking.answers, texts))
            sides = [{"input_ids": chat.encode(text)} for text in texts]
            sizes = [len(side["input_ids"]) for side in sides]
            margins = [record.columns.get(MARGIN, 0.0) for record in own for _ in record.pairs]
            fitting = []
            for (a, b), margin in zip(ranking.pairs, margins, strict=True):
                if sides[a] == sides[b]:
                    counts[_ALIKE] += 1
                elif max(sizes[a], sizes[b]) > limit:
                    counts[_TOO_LONG] += 1
                else:
                    fitting.append(((a, b), Pair(sides[a], sides[b], margin)))
            if fitting:
                places, rows = zip(*fitting, strict=True)
                prompts.append(_Prompt(ranking.problem, ranking.answers, [*places], [*rows]))
            longest = max(longest, *sizes)
            progress.advance()
    fix = f"The longest has {longest} tokens; raise {stage}.max_length, now {limit}."
    if not prompts and counts[_TOO_LONG]:
        which = "pair whose sides differ" if counts[_ALIKE] else "pair"
        raise InputError(f"{stage}: every {which} is too long to learn from. {fix}")
    if not prompts:
        how = "removes the reasoning, which " * bool(counts[_UNREAD])
        raise InputError(
            f"{stage}: the chat template {how}makes the two sides of every pair the same. "
            + _KEEPING
        )
    return prompts, counts, fix


def _evaluate(setup: Setup, algorithm: BradleyTerry, held: Sequence[_Prompt]) -> Evaluation:
    """In the job's precision, as a reward is. Weights that are rounded to bf16 move a score."""
    pairs = [pair for each in held for pair in each.rows]
    with setup.inference() as model:
        scores = setup.rank_group.split(partial(score_rows, model), sides_of(pairs))
    loss = algorithm.terms(pairs, torch.tensor(scores), len(pairs))
    texts = ((each, a, b) for each in held for a, b in each.pairs)
    samples = [
        {"id": each.problem.id, "question": each.problem.question}
        | {"chosen": each.answers[a], "rejected": each.answers[b]}
        | {"chosen_score": scores[i], "rejected_score": scores[len(pairs) + i]}
        for i, (each, a, b) in enumerate(islice(texts, setup.settings.eval_samples))
    ]
    metrics = {name: float(x) for name, x in {"loss": loss.value, **loss.metrics}.items()}
    return Evaluation(metrics, samples, -metrics["loss"])
