"""Supervised fine-tuning, with the loss on each reply and its end token."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refine_core.config.training import Sft
from refine_core.context import Context, Summary
from refine_core.data.records import Conversation
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.generation.tool_calls import Schema
from refine_core.models.labels import IGNORED, label_count
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.calibration import store_held_out
from refine_core.stages.supervised import SamplePrompt, Validation, train_supervised
from refine_core.telemetry.progress import Progress
from refine_core.training.algorithms.supervised import REPLY, Row
from refine_core.training.setup import Setup
from refine_core.training.sources.base import shuffled_batches

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    ids: list[int]
    labels: list[int]
    source: Conversation

    @property
    def row(self) -> Row:
        return Row({REPLY: (self.ids, self.labels)})


def train_sft(
    context: Context[Any], spec: ModelSpec, conversations: Sequence[Conversation], settings: Sft
) -> Summary:
    """Train, and export to the stage's `model/`."""
    setup, seed = Setup(context, spec, settings), context.job.seed
    tools = Toolbox.of(settings).schemas
    every, too_long = make_examples(conversations, setup.chat, settings, context.stage, tools)
    examples, held = hold_out(every, settings.eval_size, seed, lambda e: prompt_of(e.source))
    if copies := len(every) - len(examples) - len(held):
        logger.info(
            f"{context.stage}: {copies} more sequences are left out: their prompt is held out"
        )
    setup.require_same(len(examples))
    store_held_out(context, [each.source for each in held])
    steps = settings.steps_for(len(examples), settings.batch_size)
    batches = shuffled_batches([each.row for each in examples], steps, settings.batch_size, seed)
    validation = _validation(setup.chat, held, settings.eval_samples, tools)
    return {
        "sequences": len(examples),
        "held_out": len(held) + copies,
        **too_long,
        "tokens": sum(row.tokens for batch in batches for row in batch),
        **train_supervised(setup, steps, lambda n: (batches[n], {}), {REPLY: 1}, validation, True),
    }


def _validation(
    chat: Chat, held: Sequence[Example], shown: int, tools: Sequence[Schema]
) -> Validation:
    prompts = [
        SamplePrompt(
            chat.encode(chat.render(problem.prompt, tools=problem.tools or tools)),
            {"id": problem.id, "question": problem.question, "reference": problem.solution},
        )
        for problem in (each.source.last_question() for each in held[:shown])
    ]
    longest = max((label_count((each.ids, each.labels)) for each in held[:shown]), default=1)
    return Validation([each.row for each in held], prompts, longest * 3 // 2)


def make_examples(
    conversations: Sequence[Conversation],
    chat: Chat,
    settings: Sft,
    stage: str,
    tools: Sequence[Schema] = (),
) -> tuple[list[Example], dict[str, int]]:
    """Return the sequences, and a count of each way in which one was too long.

    `tools` are shown in the rows that have none of their own.
    """
    limit = settings.max_length
    examples, counts, longest = [], Counter[str](), 0
    with Progress(f"{stage} rows tokenised", len(conversations), is_setup=True) as progress:
        for conversation in conversations:
            for ids, labels in chat.labelled(conversation.messages, conversation.tools or tools):
                longest = max(longest, len(ids))
                if len(ids) > limit and settings.overlong == "drop":
                    counts["dropped_too_long"] += 1
                elif all(label == IGNORED for label in labels[:limit]):
                    counts["dropped_no_label_left"] += 1
                else:
                    counts["truncated"] += len(ids) > limit
                    examples.append(Example(ids[:limit], labels[:limit], conversation))
            progress.advance()
    fix = f"The longest has {longest} tokens; raise {stage}.max_length, now {limit}."
    if not examples:
        raise InputError(f"{stage}: every row is too long to learn from. {fix}")
    return examples, warn_of_length(stage, "rows", counts, fix)


def warn_of_length(stage: str, what: str, counts: Counter[str], fix: str) -> dict[str, int]:
    """Return the counts that are not zero."""
    if faults := +counts:
        listing = ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in faults.items())
        logger.warning(f"{stage}: some {what} are too long ({listing}). {fix}")
    return dict(faults)
