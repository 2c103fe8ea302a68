"""Tools and their calls in messages, for local models and servers alike."""

from collections.abc import Sequence
from typing import Any

from refine_core.data.records import Message

Schema = dict[str, Any]
"""A tool as transformers' `get_json_schema` describes it."""


class UnreadableCallError(ValueError):
    """The model began a call, and wrote it wrongly."""


def call_of(name: str, arguments: dict[str, Any] | str) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_call_ids(turns: Sequence[Message]) -> list[Message]:
    """Some templates and all servers want each result tied to its call by an id of nine signs."""
    tied, waiting = [], list[str]()
    for place, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            waiting = [f"{place:05}c{number:03}" for number in range(len(calls))]
            calls = [call | {"id": id_} for call, id_ in zip(calls, waiting, strict=True)]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            turn = turn | {"tool_call_id": waiting.pop(0)}
        tied.append(turn)
    return tied
