"""Finding a record's fields among a row's columns."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from refine_core.data.readers import Row
from refine_core.errors import InputError, excerpt, suggest

# For each field, groups of column names. An earlier group wins; two names of one group must agree.
_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "id": (("id",),),
    "question": (("question", "problem"), ("prompt",)),
    "stem": (("question_stem", "query"),),
    "gold": (("gold",), ("answer", "ground_truth", "final_answer"), ("gtruth_answer", "answerkey")),
    "solution": (("solution",),),
    "choices": (("choices", "options"), ("cands",)),
    "passage": (("passage", "context"),),
    "knowledge": (("knowledge", "knowledges"), ("facts",), ("fact1",)),
    "right_choice": (("correct answer",),),
    "response": (("response",), ("completion", "output"), ("message_content",)),
    "samples": (("responses", "completions", "generations"), ("code",)),
    "reasoning": (("reasoning", "reasoning_content"), ("message_thinking",)),
    "tokens": (("tokens",),),
    "truncated": (("truncated",),),
    "messages": (("messages", "conversations"),),
    "system": (("system",),),
    "instruction": (("instruction",),),
    "input": (("input",),),
    "history": (("history",),),
    "answers": (("answers",),),
    "chosen": (("chosen",),),
    "rejected": (("rejected",),),
    "first": (("output_1", "output 1"),),
    "second": (("output_2", "output 2"),),
    "label": (("label",),),
    "chosen_feedback": (("chosen_feedback", "chosen feedback"),),
    "rejected_feedback": (("rejected_feedback", "rejected feedback"),),
    "scores": (("scores", "rewards", "ratings"),),
    "ranks": (("ranks",),),
    "reference": (("reference",),),
    "summaries": (("summaries",),),
    "info": (("info",),),
    "choice": (("choice",),),
    "votes": (("preference",),),
    "passages": (("passages",),),
    "text": (("text",),),
    "steps": (("steps",), ("explanations",)),
    "equation": (("equation",),),
    "numbers": (("numbers",),),
    "body": (("body",),),
    "last_sentence": (("ques",),),
    "rules": (("rules",),),
    "fact": (("fact",),),
    "conclusion": (("consequents",),),
    "story": (("actor_input",),),
    "story_end": (("actor_output",),),
    "situation": (("situation",),),
    "intention": (("intention",),),
    "immoral_action": (("immoral_action",),),
    "norm": (("norm",),),
    "moral_action": (("moral_action",),),
}


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def is_whole_text(value: Any) -> bool:
    """JSON can hold half of a Unicode character, which no tokenizer takes."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def trimmed(text: str) -> str:
    """Without the spaces around it, but for the indentation of a first line among several."""
    indented = re.match(r"(?:[ \t]*\r?\n)*((?: {2}|\t)[ \t]*)\S", text)
    return (indented[1] if indented and "\n" in text.strip() else "") + text.strip()


class Fields:
    """One row, read by field name. `columns` is the user's choice of column for a field."""

    def __init__(self, row: Row, columns: Mapping[str, str]) -> None:
        self.row = row
        self._chosen = columns
        self._columns: dict[str, list[str]] = {}
        for name in row.values:
            self._columns.setdefault(name.strip().lower(), []).append(name)
        for field in columns:
            if field not in _NAMES:
                raise InputError(f"There is no field {field!r}. {suggest(field, _NAMES)}")

    def column(self, field: str) -> str | None:
        if chosen := self._chosen.get(field):
            found = [chosen] if chosen in self.row.values else self._columns.get(chosen.lower())
            if not found:
                raise self.row.error(chosen, f"not found. {suggest(chosen, self.row.values)}")
            return found[0]
        for group in _NAMES[field]:
            found = [column for name in group for column in self._columns.get(name, [])]
            if len({str(self.row.values[column]) for column in found}) > 1:
                raise InputError(
                    f"{self.row.place}: {found[0]!r} and {found[1]!r} could both be the {field}. "
                    + _how_to_choose(field, found[0])
                )
            if found:
                return found[0]
        return None

    def value(self, field: str) -> Any:
        column = self.column(field)
        return None if column is None else self.row.values[column]

    def optional_text(self, field: str) -> str | None:
        """Return text, or a number as it was typed; None when the cell is absent or blank."""
        value = self.value(field)
        if is_blank(value):
            return None
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
            raise self.error(field, f"expected text, got {excerpt(value)}. Write it as a string.")
        text = str(value).strip()
        if not is_whole_text(text):
            raise self.error(field, "holds half of a Unicode character. Remove the \\ud... escape.")
        return text

    def text(self, field: str) -> str:
        if (text := self.optional_text(field)) is None:
            raise self.missing(field)
        return text

    def missing(self, field: str) -> InputError:
        if self.column(field):
            return self.error(field, "is empty. Fill it in, or remove the row.")
        names = ", ".join(name for group in _NAMES[field] for name in group)
        return InputError(
            f"{self.row.place}: no {field} among the columns {excerpt(list(self.row.values), 200)}."
            f" Known names: {names}. {_how_to_choose(field, 'NAME')}"
        )

    def error(self, field: str, cause: str) -> InputError:
        return self.row.error(self.column(field) or field, cause)


def _how_to_choose(field: str, column: str) -> str:
    return (
        f"Name the column with --column {field}={column}, "
        f"or in a job with `columns: {{{field}: {column}}}` beside the source's `path`."
    )
