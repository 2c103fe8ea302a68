"""The kinds of record: how each is read, and how it is written so that it reads back alike."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refine_core.data.columns.fields import Fields
from refine_core.data.gym import source as gym
from refine_core.data.layouts import problems
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.responses import read_responses
from refine_core.data.layouts.steps import read_steps
from refine_core.data.layouts.tool_calls import without_nulls
from refine_core.data.parsing import Layout
from refine_core.data.records import (
    Choices,
    Conversation,
    Message,
    Preference,
    Problem,
    Response,
    has_tool_turns,
    unmarked,
)

Values = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    layout: Callable[[], Layout[Any]]
    write: Callable[[Any], Values]
    used_by: str


def _optional(record: object, *names: str) -> Values:
    return {n: value for n in names if (value := getattr(record, n)) not in (None, "", ())}


def context_columns(turns: Sequence[Message]) -> Values:
    """The `history` is pairs of texts, or the turns themselves if tools are called in them."""
    said = [unmarked(turn) for turn in turns if turn["role"] != "system"]
    texts = [turn["content"] for turn in said]
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    history = said if has_tool_turns(said) else [*zip(texts[::2], texts[1::2], strict=True)]
    return ({"system": system[0]} if system else {}) | ({"history": history} if history else {})


def gym_column(record: Problem | Conversation | Response) -> Values:
    """Without it, a row of reasoning-gym would be judged by its gold alone."""
    return {gym.COLUMN: item} if (item := record.columns.get(gym.COLUMN)) else {}


def _tools(record: Problem | Conversation) -> Values:
    """A null is read back only from JSON text."""
    tools = record.tools
    return {"tools": tools if tools == without_nulls(tools) else json.dumps(tools)} if tools else {}


def _conversation(record: Conversation) -> Values:
    own = {"id": record.id, "messages": record.messages}
    return own | _tools(record) | _optional(record, "gold") | gym_column(record)


def _problem(record: Problem) -> Values:
    asked = {"id": record.id, "question": record.question} | _tools(record)
    more = _optional(record, "gold", "solution") | gym_column(record)
    return asked | more | context_columns(record.context)


def _response(record: Response) -> Values:
    own = {name: getattr(record, name) for name in ("id", "question", "gold", "response")}
    more = _optional(record, "reasoning", "tokens", "truncated", "confidence")
    return own | more | gym_column(record) | context_columns(record.context)


def _choices(record: Choices) -> Values:
    own = {name: getattr(record, name) for name in ("id", "question", "choices", "gold")}
    return own | _optional(record, "knowledge", "passage")


def _preference(record: Preference) -> Values:
    answers = [
        {"text": a.text, "rank": a.rank} | _optional(a, "feedback", "sources")
        for a in record.answers
    ]
    own = {"id": record.id, "prompt": record.prompt, "answers": answers}
    return own | _optional(record, "gold", "reference")


def _read_text(fields: Fields, number: int) -> list[Values]:
    texts = problems.read_document(fields, number)
    return [{"id": problems.row_id(fields, number), "text": text} for text in texts]


# A file is of the first kind that reads it, so the narrower ones come first.
KINDS = {
    "preferences": Kind(PreferenceReader, _preference, "dpo, reward_model, hindsight, check-judge"),
    "responses": Kind(lambda: read_responses, _response, "grade, audit --responses"),
    "steps": Kind(
        lambda: read_steps, lambda record: _problem(record) | {"steps": record.steps}, "refiner"
    ),
    "choices": Kind(lambda: problems.read_choices, _choices, "crystal"),
    "problems": Kind(lambda: problems.read_problem, _problem, "refine, grpo, ppo, audit --data"),
    "conversations": Kind(lambda: problems.read_conversation, _conversation, "sft"),
    "prompts": Kind(lambda: problems.read_prompt_row, _problem, "grpo and ppo with own rewards"),
    "text": Kind(lambda: _read_text, dict, "hindsight.general_text"),
}
