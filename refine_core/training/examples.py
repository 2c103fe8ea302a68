"""Conversations as training sequences of bounded length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from refine_core.config.training import Sft
from refine_core.data.records import Conversation
from refine_core.errors import InputError
from refine_core.generation.chat import Chat
from refine_core.models.labels import IGNORED
from refine_core.telemetry.progress import Progress, warn


@dataclass(frozen=True)
class Example:
    ids: list[int]
    labels: list[int]
    source: Conversation


def make_examples(
    conversations: Sequence[Conversation], chat: Chat, settings: Sft, stage: str
) -> tuple[list[Example], dict[str, int]]:
    """Return the sequences, and a count of each way in which one was too long."""
    limit = settings.max_length
    examples, counts, longest = [], Counter[str](), 0
    with Progress(f"{stage} rows tokenised", len(conversations)) as progress:
        for conversation in conversations:
            for ids, labels in chat.labelled(conversation.messages):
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
        warn(f"{stage}: some {what} are too long ({listing}). {fix}")
    return dict(faults)
