"""Conversations in the OpenAI, ShareGPT, Alpaca and prompt-completion layouts."""

import json
from contextlib import suppress
from typing import Any

from refine_core.data.fields import Fields, is_blank
from refine_core.data.records import Message
from refine_core.errors import excerpt

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def decoded(value: Any) -> Any:
    """Return the list that a table's cell holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_turns(fields: Fields, field: str) -> list[Message]:
    """Read a list of turns, with ShareGPT's role names translated."""
    turns = decoded(fields.value(field))
    if not isinstance(turns, list) or not turns:
        raise fields.error(field, f"expected a list of turns, got {excerpt(turns)}.")
    return [read_turn(fields, field, turn, number) for number, turn in enumerate(turns, start=1)]


def read_turn(
    fields: Fields, field: str, turn: Any, number: int, may_be_empty: bool = False
) -> Message:
    if not isinstance(turn, dict):
        raise fields.error(field, f"turn {number} must be an object with `role` and `content`.")
    role = turn.get("role", turn.get("from"))
    content = turn.get("content", turn.get("value"))
    if not isinstance(role, str) or role.lower() not in _ROLES:
        cause = f"turn {number} has the role {excerpt(role)}. Use system, user or assistant."
        raise fields.error(field, cause)
    if turn.get("tool_calls"):
        raise fields.error(field, f"turn {number} calls a tool, which cannot be trained on.")
    role = _ROLES[role.lower()]
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) or not (content.strip() or role == "system" or may_be_empty):
        raise fields.error(field, f"turn {number} needs text as content, got {excerpt(content)}.")
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    if role == "assistant" and isinstance(reasoning, str):
        content = _with_reasoning(content, reasoning)
    return {"role": role, "content": content}


def _with_reasoning(reply: str, reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{reply}"


def complete_turns(fields: Fields, field: str, turns: list[Message], last: str) -> list[Message]:
    """Add the row's system prompt, and check that user and assistant take turns up to `last`."""
    has_system = turns[0]["role"] == "system"
    for index, turn in enumerate(turns[has_system:]):
        expected = ("user", "assistant")[index % 2]
        if turn["role"] != expected:
            raise fields.error(
                field,
                f"turn {index + has_system + 1} is the {turn['role']}'s, where the {expected}'s "
                "belongs. Merge repeated turns; a system turn can only come first.",
            )
    if turns[-1]["role"] != last:
        raise fields.error(field, f"must end with a turn of the {last}. Add or remove a turn.")
    if not has_system and (system := fields.optional_text("system")):
        return [{"role": "system", "content": system}, *turns]
    return turns


def read_prompt(fields: Fields) -> list[Message]:
    """Read the turns that a model is to answer."""
    if isinstance(fields.value("question"), list):
        return complete_turns(fields, "question", read_turns(fields, "question"), "user")
    if not fields.column("question") and fields.column("instruction"):
        parts = (fields.text("instruction"), fields.optional_text("input"))
        question = "\n\n".join(part for part in parts if part)
    else:
        question = fields.text("question")
    turns = [*_history(fields), {"role": "user", "content": question}]
    return complete_turns(fields, "question", turns, "user")


def _history(fields: Fields) -> list[Message]:
    pairs = decoded(fields.value("history"))
    if is_blank(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise fields.error("history", "expected a list of [question, answer] pairs.")
    texts = [text for pair in pairs for text in pair]
    return [
        read_turn(fields, "history", {"role": ("user", "assistant")[i % 2], "content": text}, i + 1)
        for i, text in enumerate(texts)
    ]


def read_reply(fields: Fields) -> list[Message]:
    """Read the turns that follow the prompt in a prompt-completion or Alpaca row."""
    if isinstance(fields.value("response"), list) and isinstance(fields.value("question"), list):
        return read_turns(fields, "response")
    return [assistant_turn(fields, fields.text("response"))]


def assistant_turn(fields: Fields, reply: str) -> Message:
    """The reply, after the row's reasoning if it has any."""
    if reasoning := fields.optional_text("reasoning"):
        reply = _with_reasoning(reply, reasoning)
    return {"role": "assistant", "content": reply}
