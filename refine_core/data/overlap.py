"""Which evaluation questions also occur in the training data."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from refine_core.data.records import (
    ENVIRONMENT_ROW,
    Choices,
    Conversation,
    Preference,
    Problem,
    Response,
)

Asked = Problem | Conversation | Choices | Preference | Response
_OPERATORS = set("-+*/^×÷")
_TOKEN = re.compile(r"\w+|[-+*/^=<>×÷()|]|(?<=\d)!")
_LONG = 8


def seen_in_training(asked: Sequence[Asked], trained: Iterable[Asked]) -> list[bool]:
    """Case, spacing and punctuation do not count, but numbers and operators do.

    A question of eight words or more is also found inside a longer prompt, as among instructions.
    """
    if asked and ENVIRONMENT_ROW in asked[0].columns:
        rows = {record.columns.get(ENVIRONMENT_ROW) for record in trained}
        return [record.columns.get(ENVIRONMENT_ROW) in rows for record in asked]
    texts = [_text(record) for record in asked]
    questions = {text: words_of(text) for text in set(texts)}
    by_opening: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    for question in filter(None, questions.values()):
        by_opening.setdefault(question[:_LONG], set()).add(question)
    lengths = {opening: {*map(len, group)} for opening, group in by_opening.items()}
    found = set()
    for tokens in map(words_of, {_text(record) for record in trained}):
        for start in range(max(1, len(tokens) - _LONG + 1)):
            opening = tokens[start : start + _LONG]
            for length in lengths.get(opening, ()):
                part, end = tokens[start : start + length], start + length
                # One that goes on with an operator is another calculation.
                if part in by_opening[opening] and _OPERATORS.isdisjoint(tokens[end : end + 1]):
                    found.add(part)
    return [questions[text] in found for text in texts]


def _text(record: Asked) -> str:
    if isinstance(record, Response):
        return record.question
    if isinstance(record, Choices):
        return record.last_question().question
    turns = record.messages if isinstance(record, Conversation) else record.prompt
    return "\n".join(turn["content"] for turn in turns if turn["role"] == "user")


def words_of(text: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(unicodedata.normalize("NFKC", text).casefold()))
