"""Fine-tuning on chains, or on a baseline's answers, beside general text."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from refine_core.context import Summary
from refine_core.data.records import Message, Preference
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.methods.hindsight import chains
from refine_core.methods.hindsight.chains import Chain, Comparison
from refine_core.methods.hindsight.passages import passage
from refine_core.methods.hindsight.phrases import phrases_for
from refine_core.methods.hindsight.settings import HindsightJob
from refine_core.methods.hindsight.template import marking, set_marker
from refine_core.methods.hindsight.tokens import labelled, shortened
from refine_core.models import forgetting
from refine_core.models.forgetting import Forgetting
from refine_core.models.loading import ModelSpec, context_length
from refine_core.stages.dry_run import DryRun
from refine_core.stages.pairs import opening_of
from refine_core.stages.sft import warn_of_length
from refine_core.stages.supervised import SamplePrompt, Validation, train_supervised
from refine_core.telemetry.progress import Progress
from refine_core.training.algorithms.supervised import UNLIKELY, Row
from refine_core.training.setup import Setup
from refine_core.training.sources.base import data_order, like_batches

FEEDBACK, TEXT = "feedback", "general_text"


@dataclass(frozen=True)
class Example:
    comparison: Comparison
    turns: Sequence[Message]
    prompt: str
    """The turns as rendered without a marker, short enough for any of the chains."""
    tokens: int
    """Of the longest chain."""


def _make_examples(
    job: HindsightJob, chat: Chat, records: Sequence[Preference], limit: int, title: str | None
) -> tuple[list[Example], Counter[str]]:
    """A baseline gets the same examples, so that only its objective differs."""
    how, examples, counts = job.hindsight, [], Counter[str]()
    # One more, as a marker's first token may differ when it follows the prompt.
    size = cache(lambda text: len(chat.encode(text)) + 1)

    def tail_of(comparison: Comparison) -> int:
        sets = phrases_for(job.feedback, comparison.source.task)
        markers = [x for own in sets for x in (own.good, own.bad, own.better, own.worse) if x]
        answers = [answer for tied in comparison.ranks for answer in tied]
        *shown, asked = chains.question(answers[0], answers[-1], swapped=False)
        markers += [each.lead.splitlines()[-1] for each in shown]
        markers += [answer.feedback for answer in answers if job.feedback.written]
        longest = max(size(chains.lead(marker)) for marker in markers)
        links = [
            max(size(chains.lead("", a.sources)) + size(a.text) for a in tied) + longest
            for tied in comparison.ranks
        ]
        return sum(sorted(links)[-how.max_answers :]) + size(asked.lead) + size(asked.text)

    with marking(chat, None), Progress(title, len(records), is_setup=True) as progress:
        for record in records:
            for comparison in chains.comparisons_of(record, how.rankings == "chains"):
                tail = tail_of(comparison)
                if (turns := shortened(chat, record.prompt, limit - tail)) is None:
                    counts["dropped_too_long"] += 1
                    continue
                counts["prompt_shortened"] += turns != [*record.prompt]
                prompt = chat.render(turns)
                examples.append(Example(comparison, turns, prompt, size(prompt) + tail))
            progress.advance()
    if not examples:
        raise InputError(f"hindsight: every comparison is too long to learn from. {_fix(limit)}")
    return examples, counts


def _fix(limit: int) -> str:
    return f"A chain has at most {limit} tokens; see hindsight.max_length."


def check_rows(job: HindsightJob, records: Sequence[Preference], dry_run: DryRun) -> None:
    how, chat, rng = job.hindsight, dry_run.chat, random.Random(job.seed)
    set_marker(chat, job.feedback.good if how.objective == "chains" else None)
    examples, counts = _make_examples(
        job, chat, records, min(how.max_length, dry_run.context), None
    )
    total, key = len(examples) + counts["dropped_too_long"], "hindsight.max_length"
    fate = "shortened or dropped"
    dry_run.share("hindsight", "comparisons", counts.total(), total, fate, key, how.max_length)
    chosen = [examples[0], max(examples, key=lambda example: example.tokens)]
    rows = [labelled(chat, e.prompt, targets_of(job, e.comparison, rng)[FEEDBACK]) for e in chosen]
    dry_run.sequences("hindsight", rows)


def divide(
    job: HindsightJob, spec: ModelSpec, chat: Chat, records: Sequence[Preference]
) -> tuple[list[Example], list[Example], Summary]:
    """The examples to train on, held-out ones of other prompts, and their counts."""
    how = job.hindsight
    limit = min(how.max_length, context_length(spec.config))
    every, counts = _make_examples(job, chat, records, limit, "hindsight rows tokenised")
    too_long = warn_of_length("hindsight", "comparisons", counts, _fix(limit))
    kept, held = hold_out(
        every,
        how.eval_size,
        job.seed,
        lambda e: opening_of(e.comparison.source),
        lambda e: prompt_of(e.comparison.source),
    )
    return kept, held, {"comparisons": len(kept), "held_out": len(every) - len(kept), **too_long}


def targets_of(job: HindsightJob, comparison: Comparison, rng: random.Random) -> dict[str, Chain]:
    """By the name of their loss."""
    how = job.hindsight
    if how.objective == "chains":
        return {FEEDBACK: chains.draw(comparison, job.feedback, how, rng)}
    good, bad = ([chains.link("", answer)] for answer in chains.pick(comparison, 2, rng))
    if how.objective == "unlikelihood":
        return {FEEDBACK: good, UNLIKELY: bad}
    return {FEEDBACK: good if how.objective == "sft" else rng.choice([good, bad])}


def train(setup: Setup, records: Sequence[Preference], texts: Sequence[str]) -> Summary:
    job: HindsightJob = setup.context.job
    how, chat, text = job.hindsight, setup.chat, job.hindsight.general_text
    context = context_length(setup.spec.config)
    set_marker(chat, job.feedback.good if how.objective == "chains" else None)
    examples, held, counts = divide(job, setup.spec, chat, records)
    steps = how.steps_for(len(examples), how.batch_size)
    batches = like_batches(examples, steps, how.batch_size, job.seed, lambda each: each.tokens)
    order = data_order(len(texts), steps * how.passages, job.seed) if how.passages else []

    def sequences(example: Example, rng: random.Random) -> dict[str, Any]:
        own = targets_of(job, example.comparison, rng)
        return {name: labelled(chat, example.prompt, chain) for name, chain in own.items()}

    @cache
    def prepare_model() -> None:
        with setup.inference() as model:
            forgetting.prepare_model(model, job.model, "hindsight.max_masking")

    def prepare(step: int) -> tuple[list[Row], dict[str, float]]:
        """Chains, passages and masks each have their own random numbers, so ablations pair up."""
        of_chains, of_text, of_masks = (random.Random(f"{job.seed}/{step}/{n}") for n in range(3))
        rows = [sequences(example, of_chains) for example in batches[step]]
        for number in order[step * how.passages : (step + 1) * how.passages]:
            assert text
            rows.append(
                {TEXT: passage(chat, texts[number], min(text.max_length, context), of_text)}
            )
        if not how.max_masking:
            return [*map(Row, rows)], {}
        prepare_model()
        ratios = [of_masks.uniform(how.min_masking, how.max_masking) for _ in rows]
        drawn = [Forgetting(ratio, of_masks.getrandbits(63)) for ratio in ratios]
        return [*map(Row, rows, drawn)], {}

    rng = random.Random(job.seed)
    held_rows = [Row({FEEDBACK: sequences(example, rng)[FEEDBACK]}) for example in held]
    shown = [_sample_prompt(chat, example) for example in held[: how.eval_samples]]
    validation = Validation(held_rows, shown, job.audit.max_tokens)
    weights = {FEEDBACK: 1, UNLIKELY: 1, TEXT: text.weight if text else 0}
    return counts | train_supervised(setup, steps, prepare, weights, validation)


def _sample_prompt(chat: Chat, example: Example) -> SamplePrompt:
    fields = {"id": example.comparison.source.id, "question": example.turns[-1]["content"]}
    fields["reference"] = example.comparison.ranks[0][0].text
    return SamplePrompt(chat.encode(chat.render(example.turns)), fields)
