"""DPO: training on pairs of answers, against log-probabilities that are computed once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from refine_core.config.dpo import Dpo
from refine_core.context import Context, Summary
from refine_core.data.records import Preference
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.models.labels import Labelled, label_count
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import aux_loss_weight, total_logprobs
from refine_core.stages.implicit_reward import labelled_answers
from refine_core.stages.pairs import Ranking, hold_out_rankings, rankings_of
from refine_core.stages.sft import warn_of_length
from refine_core.stages.supervised import SamplePrompt, Validation, sample_answers
from refine_core.telemetry import meter
from refine_core.telemetry.progress import Progress
from refine_core.training.algorithms.dpo import DpoLoss, Pair, Reply, count_pairs
from refine_core.training.evaluation import Evaluation, Evaluator
from refine_core.training.logs.history import summed
from refine_core.training.setup import Setup
from refine_core.training.sources.base import Batch, BatchSource, Update, chunks, grouped_batches
from refine_core.training.trainer import train

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun


@dataclass(frozen=True, eq=False)
class Example:
    """A ranking as tokens, with those of its pairs that can be learnt from."""

    source: Ranking
    rows: list[Labelled]
    pairs: list[tuple[int, int]]

    @property
    def drawn(self) -> "list[Drawn]":
        return [(self, *pair) for pair in self.pairs]

    @property
    def longest(self) -> int:
        return max(len(ids) for ids, _ in self.rows)


Drawn = tuple[Example, int, int]
"""A pair, by the places of its better and its worse answer."""


def train_dpo(
    context: Context[Any], spec: ModelSpec, records: Sequence[Preference], settings: Dpo
) -> Summary:
    """Train, and export to the stage's `model/`."""
    setup, seed, stage = Setup(context, spec, settings), context.job.seed, context.stage
    kept, aside = hold_out_rankings(rankings_of(records), settings.eval_size, seed)
    with Progress(f"{stage} prompts tokenised", len(kept) + len(aside), is_setup=True) as progress:
        tokenising = Tokenising(setup.chat, settings, stage, progress)
        examples = tokenising.training_examples(kept)
        held = tokenising.examples(aside)
    too_long = warn_of_length(stage, "pairs", tokenising.counts, tokenising.fix)
    count = sum(len(each.pairs) for each in examples)
    steps = settings.steps_for(count, settings.batch_size)
    batches = grouped_batches([each.drawn for each in examples], steps, settings.batch_size, seed)
    held_pairs = [pair for each in held for pair in each.drawn]
    setup.prepare([1] * steps)
    replies = _with_reference(setup, chain(*batches, held_pairs))
    source = _PairSource(steps, batches, replies, setup.micro_batch)
    algorithm = DpoLoss(settings, aux_loss_weight(setup.model))
    shown = _shown(setup.chat, held[: settings.eval_samples])
    evaluator = Evaluator(lambda _: _evaluate(setup, algorithm, source.update(held_pairs), shown))
    return {
        "prompts": len(examples),
        "pairs": count,
        "held_out": len(held),
        **too_long,
        **train(setup, source, algorithm, evaluator if held else None),
    }


class Tokenising:
    """Makes examples, and counts the pairs that `max_length` changes or leaves out."""

    def __init__(self, chat: Chat, settings: Dpo, stage: str, progress: Progress) -> None:
        self._chat, self._settings, self._stage, self._progress = chat, settings, stage, progress
        self.counts, self._longest = Counter[str](), 0

    @property
    def fix(self) -> str:
        key, limit = f"{self._stage}.max_length", self._settings.max_length
        return f"The longest has {self._longest} tokens; raise {key}, now {limit}."

    def examples(self, rankings: Sequence[Ranking]) -> list[Example]:
        return [each for each in map(self._example, rankings) if each.pairs]

    def training_examples(self, rankings: Sequence[Ranking]) -> list[Example]:
        if examples := self.examples(rankings):
            return examples
        raise InputError(f"{self._stage}: every pair is too long to learn from. {self.fix}")

    def _example(self, ranking: Ranking) -> Example:
        whole, limit = labelled_answers(self._chat, ranking), self._settings.max_length
        rows, pairs = [(ids[:limit], labels[:limit]) for ids, labels in whole], []
        for pair in ranking.pairs:
            longest, both = max(len(whole[n][0]) for n in pair), [rows[n] for n in pair]
            self._longest = max(self._longest, longest)
            if longest > limit and self._settings.overlong == "drop":
                self.counts["dropped_too_long"] += 1
            elif longest > limit and (both[0] == both[1] or not all(map(label_count, both))):
                self.counts["dropped_no_difference_left"] += 1
            else:
                self.counts["truncated"] += longest > limit
                pairs.append(pair)
        self._progress.advance()
        return Example(ranking, rows, pairs)


def check_pairs(check: "DryRun", stage: str, records: Sequence[Preference], how: Dpo) -> None:
    """The stage's dry run."""
    if stage not in check.open:
        return
    rankings, _ = hold_out_rankings(rankings_of(records), how.eval_size, check.job.seed)
    some, progress = check.some(rankings), Progress(None, len(rankings), is_setup=True)
    tokenising = Tokenising(check.chat, how, stage, progress)
    with check.faults.caught():
        examples = tokenising.training_examples(some)
        long, total = tokenising.counts.total(), sum(len(each.pairs) for each in some)
        fate = "dropped" if how.overlong == "drop" else "truncated or dropped"
        check.share(stage, "pairs", long, total, fate, f"{stage}.max_length", how.max_length)
        examples += tokenising.examples([max(rankings, key=_characters)])
        rows = [each.rows[n] for each in examples for pair in each.pairs for n in pair]
        check.sequences(stage, rows, f"Lower {stage}.max_length to {check.context}.")
        check.tokens[stage] *= 2  # For the estimate of memory, in which a row is a pair.


def _characters(ranking: Ranking) -> int:
    return len(str(ranking.problem.prompt)) + max(map(len, ranking.answers))


def _with_reference(setup: Setup, pairs: Iterable[Drawn]) -> dict[tuple[Example, int], Reply]:
    """The model is still its own reference, as even a resumed stage has read no checkpoint yet."""
    used: dict[Example, dict[int, Labelled]] = {}
    for example, *places in pairs:
        used.setdefault(example, {}).update((n, example.rows[n]) for n in places)
    groups, context = [[*own.values()] for own in used.values()], setup.context
    title, journal = f"{context.stage} passes of the reference", context.journal("reference")
    setup.model.eval()
    with meter.phase("evaluate"), setup.inference() as model:
        scored = total_logprobs(model, groups, title, journal)
        setup.rank_group.gather(None)  # Uneven work ends in a wait on the CPU.
    return {
        (example, place): Reply(row, logprob)
        for (example, own), logprobs in zip(used.items(), scored, strict=True)
        for (place, row), logprob in zip(own.items(), logprobs, strict=True)
    }


@dataclass
class _PairSource(BatchSource[Pair]):
    steps: int
    batches: Sequence[Sequence[Drawn]]
    replies: dict[tuple[Example, int], Reply]
    micro_batch: int

    def next_batch(self, step: int) -> Batch[Pair]:
        return Batch([self.update(self.batches[step])])

    def update(self, drawn: Sequence[Drawn]) -> Update[Pair]:
        """Prompts of like length share a pass, which saves padding."""
        pairs = [
            Pair(self.replies[example, better], self.replies[example, worse])
            for example, better, worse in sorted(drawn, key=lambda each: each[0].longest)
        ]
        return Update(chunks(pairs, self.micro_batch), count_pairs(pairs))


def _shown(chat: Chat, examples: Sequence[Example]) -> Validation:
    prompts, longest = [], 1
    for each in examples:
        problem, (best, _) = each.source.problem, each.pairs[0]
        fields = {"id": problem.id, "question": problem.question}
        ids = chat.encode(chat.render(problem.prompt, tools=problem.tools))
        prompts.append(SamplePrompt(ids, fields | {"reference": each.source.answers[best]}))
        longest = max(longest, label_count(each.rows[best]))
    return Validation((), prompts, longest * 3 // 2)


@torch.no_grad()
def _evaluate(
    setup: Setup, algorithm: DpoLoss, held: Update[Pair], shown: Validation
) -> Evaluation:
    def measure(rows: Sequence[Pair]) -> dict[str, float]:
        setup.rank_group.raise_if_stopping()
        loss = algorithm.loss(setup.model, rows, held.normalizers)
        meter.made_progress()
        return summed([{"loss": loss.value, **loss.metrics}])

    with setup.inference():
        parts = setup.rank_group.split(lambda own: [*map(measure, own)], held.micro_batches)
        return Evaluation(summed(parts), sample_answers(setup, shown))
