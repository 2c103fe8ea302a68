"""Conversations in the OpenAI, ShareGPT, Alpaca and prompt-completion layouts."""

import json
from contextlib import suppress
from typing import Any

from refine_core.config import limits
from refine_core.data.columns.fields import Fields, is_blank
from refine_core.data.formats.rows import UnclearError
from refine_core.data.layouts.tool_calls import read_turns_with_tools
from refine_core.data.layouts.turns import read_turn, with_reasoning
from refine_core.data.layouts.word_problems import whole_problem, whole_question
from refine_core.data.records import CALLS, Message, has_tool_turns, up_to_question
from refine_core.errors import excerpt

_REASONING_MODES = ("on", "off", "true", "false", "none", "low", "medium", "high")


def decoded(value: Any, openings: str = "[") -> Any:
    """Return the list that a table's cell holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(tuple(openings)):
        with suppress(ValueError, RecursionError):
            return value if limits.is_too_deep(found := json.loads(value)) else found
    return value


def read_turns(fields: Fields, field: str) -> list[Message]:
    """Read a list of turns, with ShareGPT's role names translated."""
    turns = decoded(fields.value(field))
    if not isinstance(turns, list) or not turns:
        raise fields.error(field, f"expected a list of turns, got {excerpt(turns)}.")
    return read_turns_with_tools(fields, field, turns)


def are_turns(value: object) -> bool:
    """A text may itself be a JSON list."""
    first = value[0] if isinstance(value, list) and value else None
    keys = first.keys() if isinstance(first, dict) else set[str]()
    return "from" in keys or ("role" in keys and bool(keys & {"content", CALLS, "function_call"}))


def complete_turns(fields: Fields, field: str, turns: list[Message], last: str) -> list[Message]:
    """Add the row's system prompt, and check that user and assistant take turns up to `last`."""
    has_system = turns[0]["role"] == "system"
    expected = "user"
    for index, turn in enumerate(turns[has_system:]):
        if turn["role"] != expected and not (turn["role"] == "tool" and expected == "assistant"):
            raise fields.error(
                field,
                f"turn {index + has_system + 1} is the {turn['role']}'s, where the {expected}'s "
                "belongs. Merge repeated turns; a system turn can only come first.",
            )
        expected = (
            "tool" if CALLS in turn else "user" if turn["role"] == "assistant" else "assistant"
        )
    if turns[-1]["role"] != last:
        raise fields.error(field, f"must end with a turn of the {last}. Add or remove a turn.")
    if not has_system and (system := fields.optional_text("system")):
        return [{"role": "system", "content": system}, *turns]
    return turns


def read_prompt(fields: Fields) -> list[Message]:
    """Read the turns that a model is to answer."""
    is_named = any(map(fields.column, ("question", "instruction", "messages")))
    if _holds_turns(fields, field := "question" if is_named else "input"):
        return complete_turns(fields, field, read_turns(fields, field), "user")
    if fields.column("question"):
        question = whole_problem(fields)[0] if fields.column("equation") else whole_question(fields)
    elif fields.column("instruction"):
        parts = (fields.text("instruction"), fields.optional_text("input"))
        question = "\n\n".join(part for part in parts if part)
    elif fields.column("messages"):
        turns = read_turns(fields, "messages")
        if turns[-1]["role"] == "assistant" and len(turns) > 1:
            turns = complete_turns(fields, "messages", turns, "assistant")
            return up_to_question(turns)
        return complete_turns(fields, "messages", turns, "user")
    else:
        question = fields.text("input" if fields.column("input") else "question")
    turns = [*_history(fields), {"role": "user", "content": question}]
    return complete_turns(fields, "question", turns, "user")


def last_reply(fields: Fields) -> Message | None:
    """The assistant's last turn, in a row whose question is among its messages."""
    if fields.column("question") or fields.column("instruction") or not fields.column("messages"):
        return None
    last = read_turns(fields, "messages")[-1]
    return last if last["role"] == "assistant" else None


def ends_in_result(fields: Fields) -> bool:
    """Whether a row's prompt is turns, of which the last is a tool's."""
    return _holds_turns(fields, "question") and read_turns(fields, "question")[-1]["role"] == "tool"


def without_tool_turns(fields: Fields, field: str, turns: list[Message]) -> list[Message]:
    if has_tool_turns(turns):
        cause = "has tool calls, which this layout cannot hold. Remove the row."
        raise fields.error(field, cause)
    return turns


def _holds_turns(fields: Fields, field: str) -> bool:
    value = fields.peek(field)
    return isinstance(value, list) or are_turns(decoded(value))


def _history(fields: Fields) -> list[Message]:
    pairs = decoded(fields.value("history"))
    if is_blank(pairs):
        return []
    if are_turns(pairs):
        return read_turns(fields, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise fields.error("history", "expected a list of [question, answer] pairs, or of turns.")
    texts = [text for pair in pairs for text in pair]
    return [
        read_turn(fields, "history", {"role": ("user", "assistant")[i % 2], "content": text}, i + 1)
        for i, text in enumerate(texts)
    ]


def read_reply(fields: Fields) -> list[Message]:
    """Read the turns that follow the prompt in a prompt-completion or Alpaca row."""
    is_chat = are_turns(fields.peek("response")) or _holds_turns(fields, "question")
    if is_chat and _holds_turns(fields, "response"):
        return read_turns(fields, "response")
    return [assistant_turn(fields, fields.text("response"))]


def assistant_turn(fields: Fields, reply: str) -> Message:
    """The reply, after the row's reasoning if it has any."""
    if reasoning := fields.optional_text("reasoning"):
        if reasoning.lower() in _REASONING_MODES:
            cause = f"{reasoning!r} is a mode, and would be learnt as the reasoning."
            how = fields.how_to_ignore(fields.used["reasoning"])
            raise UnclearError(str(fields.error("reasoning", f"{cause} {how}")))
        reply = with_reasoning(reply, reasoning)
    return {"role": "assistant", "content": reply}
