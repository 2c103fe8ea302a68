"""Rows that say which of some answers is better."""

from typing import Any

from refine_core.data.chat import complete_turns, decoded, read_prompt, read_turns
from refine_core.data.fields import Fields
from refine_core.data.layouts import row_id
from refine_core.data.records import Answer, Message, Preference
from refine_core.errors import InputError, excerpt

_RANKS = {"1": (0, 1), "2": (1, 0), "tie": (0, 0)}


def read_preference(fields: Fields, number: int) -> Preference:
    if fields.column("answers"):
        answers = _ranked(fields)
    elif fields.column("chosen"):
        answers = [Answer(_text(fields, "chosen"), 0), Answer(_text(fields, "rejected"), 1)]
    elif fields.column("first"):
        answers = _labelled(fields)
    else:
        columns = excerpt(list(fields.row.values), 200)
        raise InputError(
            f"{fields.row.place}: no pair among the columns {columns}. Give `chosen` and "
            "`rejected`; or `output_1`, `output_2` and `label`; or `answers`."
        )
    return Preference(row_id(fields, number), tuple(_prompt(fields)), tuple(answers))


def _prompt(fields: Fields) -> list[Message]:
    if fields.column("question") or fields.column("instruction"):
        return read_prompt(fields)
    if isinstance(fields.value("chosen"), list) and (turns := read_turns(fields, "chosen")[:-1]):
        return complete_turns(fields, "chosen", turns, "user")
    if fields.column("input"):
        return [{"role": "user", "content": fields.text("input")}]
    raise fields.missing("question")


def _text(fields: Fields, field: str) -> str:
    """An answer may be empty, or the last turn of a conversation."""
    if not fields.column(field):
        raise fields.missing(field)
    if not isinstance(fields.value(field), list):
        return fields.optional_text(field) or ""
    last = read_turns(fields, field)[-1]
    if last["role"] != "assistant":
        raise fields.error(field, "must end with a turn of the assistant. Add or remove a turn.")
    return last["content"]


def _labelled(fields: Fields) -> list[Answer]:
    label = fields.text("label")
    if not (ranks := _RANKS.get(label.lower().removesuffix(".0"))):
        raise fields.error("label", f"{excerpt(label)} names no output. Write 1, 2 or tie.")
    return [Answer(_text(fields, "first"), ranks[0]), Answer(_text(fields, "second"), ranks[1])]


def _ranked(fields: Fields) -> list[Answer]:
    def is_answer(item: Any) -> bool:
        is_object = isinstance(item, dict)
        return is_object and isinstance(item.get("text"), str) and type(item.get("rank")) is int

    items = decoded(fields.value("answers"))
    if not (isinstance(items, list) and len(items) >= 2 and all(map(is_answer, items))):
        raise fields.error(
            "answers",
            f"expected two or more objects with `text` and a whole `rank`, got {excerpt(items)}.",
        )
    return [Answer(item["text"], item["rank"]) for item in items]
