"""Rows as the tasks of an environment, whose `reset` gets every column."""

from dataclasses import replace

from refine_core.data.columns.fields import Fields, is_blank
from refine_core.data.columns.names import NAMES, plain_name
from refine_core.data.layouts.conversations import decoded, read_prompt
from refine_core.data.layouts.problems import gold_and_solution, row_id
from refine_core.data.layouts.turns import read_turn
from refine_core.data.records import ENVIRONMENT_ROW, Message, Problem
from refine_core.storage.files import json_digest


def read_environment_row(fields: Fields, number: int) -> Problem:
    """The model is shown only the prompt, which may be empty. Other columns may be secret."""
    *context, last = _prompt(fields)
    gold, solution = gold_and_solution(fields) if _has_plain_gold(fields) else (None, None)
    id_ = row_id(fields, number)
    task = {name: str(x) for name, x in fields.columns.items() if name != fields.used.get("id")}
    columns = {**fields.columns, ENVIRONMENT_ROW: json_digest(sorted(task.items()))[:16]}
    return Problem(id_, last["content"], gold, solution, tuple(context), columns)


def _prompt(fields: Fields) -> list[Message]:
    if "prompt" in map(plain_name, fields.row.values) and not fields.is_chosen("question"):
        # As in TRL, a `question` or an `input` beside it is for the environment alone.
        shown = ("prompt", *NAMES["system"][0])
        values = {name: x for name, x in fields.row.values.items() if plain_name(name) in shown}
        fields = Fields(replace(fields.row, values=values), fields.scorer)
    field = "messages" if fields.column("messages") else "question"
    turns = decoded(fields.value(field))
    if is_blank(turns) and not fields.column("instruction"):
        turns = [{"role": "user", "content": ""}]
        if system := fields.optional_text("system"):
            turns.insert(0, {"role": "system", "content": system})
    last = turns[-1] if isinstance(turns, list) and turns else None
    if isinstance(last, dict) and last.get("role") == "user" and last.get("content") == "":
        return [read_turn(fields, field, x, i, x is last) for i, x in enumerate(turns, start=1)]
    return read_prompt(fields)


def _has_plain_gold(fields: Fields) -> bool:
    """A puzzle's `solution` may be a grid, which only the environment can read."""
    return not isinstance(fields.peek("solution"), list | dict)
