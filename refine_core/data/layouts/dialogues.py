"""A `chosen` and a `rejected` answer: as text, as turns, or as whole transcripts."""

import re
from dataclasses import replace
from itertools import groupby, takewhile

from refine_core.data.columns.fields import Fields, trimmed
from refine_core.data.layouts.conversations import are_turns, complete_turns, decoded
from refine_core.data.layouts.turns import read_turn
from refine_core.data.records import Answer, Message, unmarked

# Without the two line breaks, these words also occur within messages.
_OPENING = re.compile(r"\n\n(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}
_SIDES = ("chosen", "rejected")


class DivergedError(Exception):
    """The two sides differ before their last turn, so they answer different prompts."""


def read_sides(fields: Fields) -> tuple[list[Message], list[Answer]]:
    """Return the turns that both sides begin with, which may be none, and the two answers."""
    (*shared, _), (*other, _) = sides = [_side(fields, field) for field in _SIDES]
    if shared != other:
        raise DivergedError
    for field, turns in zip(_SIDES, sides, strict=True):
        if turns[-1]["role"] != "assistant":
            cause = "must end with a turn of the assistant. Add or remove a turn."
            raise fields.error(field, cause)
    texts = [turns[-1]["content"] for turns in sides]
    while is_transcript(fields.value("chosen")) and shared and shared[-1]["role"] == "assistant":
        begun = shared.pop()["content"]  # The reply opens alike on both sides.
        texts = [f"{begun}\n\n{text}".strip() for text in texts]
    said = (fields.optional_text(f"{field}_feedback") or "" for field in _SIDES)
    answers = [*map(Answer, texts, (0, 1), said)]
    return shared, answers


def common_opening(answers: list[Answer]) -> tuple[str, list[Answer]]:
    """TRL's implicit prompt: the whole words that both texts begin with, and what follows."""
    first, second = (re.split(r"(?<=\s)(?=\S)", answer.text) for answer in answers)
    same = takewhile(lambda pair: pair[0] == pair[1], zip(first[:-1], second[:-1], strict=False))
    opening = "".join(word for word, _ in same)
    return opening.strip(), [replace(a, text=a.text.removeprefix(opening)) for a in answers]


def is_transcript(value: object) -> bool:
    """An export may have trimmed the line breaks before the first turn."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:")):
        return False
    return value.startswith("\n\n") or "\n\nAssistant:" in value


def read_transcript_prompt(fields: Fields, field: str) -> list[Message]:
    """A transcript that ends where the assistant is to go on."""
    turns = _transcript(fields, field)
    is_open = turns[-1] == {"role": "assistant", "content": ""}
    return whole_prompt(fields, field, turns[:-1] if is_open else turns)


def whole_prompt(fields: Fields, field: str, turns: list[Message]) -> list[Message]:
    """In a transcript, a speaker may be named twice in a row."""
    if is_transcript(fields.value(field)):
        turns = [
            {"role": role, "content": "\n\n".join(turn["content"] for turn in own)}
            for role, own in groupby(turns, lambda turn: turn["role"])
        ]
    return complete_turns(fields, field, turns, "user")


def _side(fields: Fields, field: str) -> list[Message]:
    """The last turn is the answer, which may be empty."""
    if not fields.column(field):
        raise fields.missing(field)
    value = decoded(fields.value(field))
    if is_transcript(value):
        return _transcript(fields, field)
    turns = [value] if isinstance(value, dict) else value
    if are_turns(turns) or (isinstance(fields.value(field), list | dict) and turns):
        *before, last = enumerate(turns, start=1)
        read = [read_turn(fields, field, turn, number) for number, turn in before]
        read.append(read_turn(fields, field, last[1], last[0], may_be_empty=True))
        return [*map(unmarked, read)]
    text = fields.optional_text(field) or ""
    return [{"role": "assistant", "content": trimmed(value) if isinstance(value, str) else text}]


def _transcript(fields: Fields, field: str) -> list[Message]:
    _, *parts = _OPENING.split(f"\n\n{fields.text(field)}")
    return [
        {"role": _ROLES[name], "content": text.strip()}
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    ]
