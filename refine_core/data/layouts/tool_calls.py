"""Tool calls, their results and the tools' schemas, in the form that chat templates take."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from refine_core.config import limits
from refine_core.data.columns.fields import Fields, is_blank, is_empty, is_whole_text
from refine_core.data.layouts.turns import (
    CALL_ROLES,
    RESULT_ROLES,
    read_turn,
    text_and_reasoning,
    turn_role,
)
from refine_core.data.records import CALLS, WEIGHT, Message, ToolSchemas
from refine_core.errors import InputError, excerpt

T = TypeVar("T")
Fault = Callable[[int, str], InputError]
"""Takes a turn's number, and a cause that goes on from `turn 2`."""

_CALL_KEYS = (CALLS, "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_JOINED_RESULTS = "\n</tool_response>\n<tool_response>\n"
"""LlamaFactory's data sets have one turn for the results of all calls."""


def read_turns_with_tools(fields: Fields, field: str, given: list[Any]) -> list[Message]:
    """Each turn with calls is followed by one result for each, in their order, or is the last."""

    def fault(number: int, cause: str) -> InputError:
        return fields.error(field, f"turn {number} {cause}")

    # Parquet gives all turns the same keys, and each call the arguments of all others, as nulls.
    is_padded = len({frozenset(turn) for turn in given if isinstance(turn, dict)}) == 1
    turns, results, last = list[Message](), dict[int, Message](), 0
    for number, turn in enumerate(given, start=1):
        try:
            if turn_role(turn) in RESULT_ROLES:
                results[number] = _result(fields, field, turn, number)
                continue
            own = _turn(fields, field, turn, number, is_padded)
        except InputError:
            raise
        except ValueError as error:
            raise fault(number, str(error)) from None
        before = turns[-1] if turns else {}
        may_join = before.get("role") == "assistant" and before.get(WEIGHT) == own.get(WEIGHT)
        if turn_role(turn) in CALL_ROLES and may_join and not (results or own["content"]):
            before[CALLS] = before.get(CALLS, []) + own[CALLS]
        else:
            turns += [*_in_order(before.get(CALLS, []), last, results, fault), own]
            if results and own["role"] != "assistant":
                raise fault(number, "follows a tool's result. Add the assistant's reply to that.")
        results, last = {}, number
    if results:
        turns += [*_in_order(turns[-1].get(CALLS, []) if turns else [], last, results, fault)]
    return turns


def _turn(fields: Fields, field: str, turn: Any, number: int, is_padded: bool) -> Message:
    if (role := turn_role(turn)) in CALL_ROLES:
        calls, text = _content(turn), ""
        if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
            thought, closing, calls = calls.partition("</think>")
            text = f"{thought}{closing}\n\n"
        rest = turn | {"role": "assistant", "content": text}
    else:
        keys = fields.without_ignored(turn) if role == "assistant" else {}
        if not (key := next((key for key in _CALL_KEYS if not is_empty(keys.get(key))), None)):
            return read_turn(fields, field, turn, number)
        calls, text = turn[key], "" if is_blank(_content(turn)) else _content(turn)
        rest = turn | {"content": text, key: None}
    is_padded = is_padded and not isinstance(calls, str)
    calls = _parsed(calls, "a call")
    read = [_call(call, is_padded) for call in (calls if isinstance(calls, list) else [calls])]
    if not read:
        raise ValueError("has no call. Write one, or remove the turn.")
    return read_turn(fields, field, rest, number, may_be_empty=True) | {CALLS: read}


def _call(call: Any, is_padded: bool) -> dict[str, Any]:
    name, function = _function(call := _parsed(call, "a call"), "a call")
    given: Any = next(
        (function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {}
    )
    arguments = _parsed(without_nulls(given) if is_padded else given, f"arguments for {name!r}")
    if not isinstance(arguments, dict):
        raise ValueError(
            f"has the arguments {excerpt(arguments)} for {name!r}. Write an object that names each."
        )
    own = {} if is_blank(call.get("id")) else {"id": str(call["id"])}
    return _writable(own | {"type": "function", "function": {"name": name, "arguments": arguments}})


def _function(value: Any, what: str) -> tuple[str, dict[str, Any]]:
    """The name and the body of a call or a schema, with or without OpenAI's wrapper."""
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
        raise ValueError(
            f"has {what} that names no function: {excerpt(value)}. Write an object with a `name`."
        )
    return name, function


def _result(fields: Fields, field: str, turn: Message, number: int) -> Message:
    """A result may be empty. One that is a number or an object is shown as its JSON."""
    if (content := _content(turn)) is None:
        raise ValueError('is a result without `content`. Write what the tool gave, or "".')
    first = content[0] if isinstance(content, list) and content else None
    if isinstance(first, dict) and str(first.get("type")).endswith(("text", "image", "image_url")):
        content = text_and_reasoning(content)[0]
    elif not isinstance(content, str):
        content = json.dumps(_writable(content), ensure_ascii=False)
    read_turn(fields, field, turn | {"role": "user", "content": content}, number, may_be_empty=True)
    named = {key: str(turn[key]) for key in ("name", "tool_call_id") if not is_blank(turn.get(key))}
    return _writable({"role": "tool", "content": content} | named)


def _in_order(
    calls: list[dict[str, Any]], number: int, results: dict[int, Message], fault: Fault
) -> Iterator[Message]:
    """A result belongs to the first open call that has its id and its name, where it gives them."""
    numbered = [(own, part) for own, x in results.items() for part in _split(x, calls, results)]
    found: dict[int, Message] = {}
    ids = {index: call.get("id") for index, call in enumerate(calls)}
    for own, result in sorted(numbered, key=lambda pair: "tool_call_id" not in pair[1]):
        fitting = (
            index
            for index, id_ in ids.items()
            if id_ in (None, result.get("tool_call_id", id_))
            and result.get("name") in (None, calls[index]["function"]["name"])
        )
        if (index := next(fitting, None)) is None:
            named = [result[key] for key in ("name", "tool_call_id") if key in result]
            raise fault(
                own,
                f"is a tool's result{f' {excerpt(named)}' * bool(named)}, but no call before it "
                f"waits for that. Add the call to the assistant's `{CALLS}`, or remove the result.",
            )
        found[index] = result
        del ids[index]
    for index, call in enumerate(calls):
        name = call["function"]["name"]
        if index not in found:
            raise fault(number, f"calls {name!r}, but no result follows. Add a `tool` turn for it.")
        yield {"role": "tool", "name": name} | found[index]


def _split(result: Message, calls: list[Any], results: dict[int, Message]) -> list[Message]:
    """The only result of several calls may hold one for each."""
    if len(calls) < 2 or len(results) > 1 or result.keys() != {"role", "content"}:
        return [result]
    parts = result["content"].split(_JOINED_RESULTS)
    with suppress(ValueError):
        parts = _parsed(result["content"], "results")
    if not isinstance(parts, list) or len(parts) != len(calls):
        return [result]
    as_json = partial(json.dumps, ensure_ascii=False)
    return [result | {"content": x if isinstance(x, str) else as_json(x)} for x in parts]


def with_tools(fields: Fields) -> Mapping[str, Any]:
    """The row's columns, in which that of its tools holds their schemas."""
    fields.sought.add("tools")
    if is_empty(given := fields.peek("tools")) or isinstance(given, bool):
        return fields.columns
    try:
        tools = _parsed(without_nulls(fields.value("tools")), "a list of tools")
        schemas = ToolSchemas(map(_schema, tools if isinstance(tools, list) else [tools]))
    except ValueError as error:
        how = fields.how_to_ignore(fields.used["tools"].partition(".")[0])
        raise fields.error("tools", f"{error} {how}") from None
    return {**fields.columns, fields.used["tools"]: schemas}


def _schema(tool: Any) -> dict[str, Any]:
    name, function = _function(_parsed(tool, "a tool"), "a tool")
    own = {
        "parameters" if key == "input_schema" else key: value
        for key, value in function.items()
        if key != "type"
    }
    if "parameters" in own:
        own["parameters"] = _parsed(own["parameters"], f"parameters for {name!r}")
        if not isinstance(own["parameters"], dict):
            got = excerpt(own["parameters"])
            raise ValueError(f"has the parameters {got} for {name!r}. Write a JSON schema.")
    return _writable({"type": "function", "function": own})


def without_nulls(value: Any) -> Any:
    """JSON text is left as it is, since nothing has added to it."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _content(turn: Message) -> Any:
    return turn.get("content", turn.get("value"))


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        if not limits.is_too_deep(found := json.loads(value)):
            return found
    except RecursionError:
        pass
    except ValueError as error:
        raise ValueError(
            f"has broken JSON as {what}: {excerpt(value)} ({error}). Correct it."
        ) from None
    raise ValueError(f"has {what} of more than {limits.NESTING} levels. Flatten that.")


def _writable(value: T) -> T:
    """Parquet may hold dates and bytes, which a chat template cannot write."""
    with suppress(TypeError, ValueError):
        if is_whole_text(json.dumps(value, ensure_ascii=False, allow_nan=False)):
            return value
    raise ValueError(
        f"holds a date, bytes, NaN or half a character: {excerpt(value, 200)}. Write it as text."
    )
