"""The logs of lm-eval, inspect_ai and OpenAI's batch API, as plain rows of responses."""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from refine_core.data.columns.names import KNOWN, plain_name
from refine_core.data.columns.unread import role_of
from refine_core.data.formats.rows import Row
from refine_core.data.layouts.turns import reasoning_of, text_and_reasoning
from refine_core.data.math.boxes import last_box
from refine_core.errors import excerpt

Values = dict[str, Any]

LM_EVAL, INSPECT, OPENAI_BATCH = "lm-eval", "inspect_ai", "OpenAI batch"
_CUT_OFF = ("length", "max_tokens", "model_length", "max_output_tokens")


def tool_of(values: Values) -> str | None:
    if "resps" in values and "doc_id" in values:
        return LM_EVAL
    if "epoch" in values and "target" in values and isinstance(values.get("output"), dict):
        return INSPECT
    if "custom_id" not in values:
        return None
    response = values.get("response")
    is_batch = "body" in response if isinstance(response, dict) else values.get("error")
    return OPENAI_BATCH if is_batch else None


def plain_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """A log's entry gives a row for each of its responses. Any other row stays as it is."""
    first_filters: dict[str, Any] = {}
    for row in rows:
        if not (tool := tool_of(row.values)):
            yield row
            continue
        origin, origin.tool = row.origin, tool
        own = row.values.get("filter") if tool == LM_EVAL else None
        if first_filters.setdefault(origin.name, own) != own:
            said = "lm-eval logs each response again for each filter. It is read once."
            origin.remark_once("filter", f"{origin.name}: {said}")
            continue
        try:
            found = _READERS[tool](row.values)
        except ValueError as error:
            yield replace(row, fault=f"this entry {error}")
        except (LookupError, TypeError, AttributeError):
            yield replace(
                row, fault=f"this is not a whole entry of {tool}'s. Export the log again."
            )
        else:
            for values in found:
                if file := origin.name.removeprefix(origin.source.path).lstrip("/"):
                    values["id"] = f"{file}/{values['id']}"  # Each log of a folder counts anew.
                yield replace(row, values=values)


def _lm_eval(entry: Values) -> list[Values]:
    texts = [text for request in entry["resps"] for text in request]
    if len(entry["resps"]) != 1 or not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError("has log-likelihoods, and no response. Log a task of `generate_until`.")
    doc, arguments, target = entry["doc"], entry["arguments"], entry["target"]
    # The prompt has the few-shot examples too, so it serves only if the question is in parts.
    parts = [name for name in doc if str(role_of(name)).startswith("prompt") and doc[name]]
    if len(parts) == 1 and isinstance(doc[parts[0]], str):
        question = doc[parts[0]]
    else:
        question = (
            arguments[0][0] if isinstance(arguments, list) else arguments["gen_args_0"]["arg_0"]
        )
        # A chat for a server is logged as one text of JSON, in a list.
        question = question[0] if isinstance(question, list) else question
    if isinstance(target, str) and target.startswith(("['", '["')):  # It is logged by `str`.
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            target = [*map(str, ast.literal_eval(target))]
    if "instruction_id_list" in doc:  # IFEval has rules, and a placeholder as its target.
        target = None
    gold = (last_box(target) or target) if isinstance(target, str) else target
    asked = {"id": entry["doc_id"], "doc": doc, "question": question, "gold": gold}
    return [_metadata(doc) | _metadata(entry) | asked | {"response": text} for text in texts]


def _inspect(sample: Values) -> list[Values]:
    if error := sample.get("error"):
        raise ValueError(
            f"failed, with {excerpt(error['message'], 100)}. Run `inspect eval-retry`."
        )
    asked = {"id": sample["id"], "question": sample["input"], "gold": sample["target"]}
    asked |= {"choices": sample.get("choices"), "epoch": sample["epoch"]}
    if asked["choices"] and sample["epoch"] != 1:  # Each epoch may shuffle them.
        asked["id"] = f"{sample['id']}/{sample['epoch']}"
    output = sample["output"]
    # Its scorers read the first choice only.
    choice = (output.get("choices") or [{"message": {"content": output.get("completion")}}])[0]
    tokens = (output.get("usage") or {}).get("output_tokens")
    said = _response(choice["message"], choice.get("stop_reason"), tokens)
    return [_metadata(sample.get("metadata") or {}) | asked | said]


def _openai_batch(line: Values) -> list[Values]:
    response = line.get("response") or {}
    body = response.get("body") or {}
    if error := line.get("error") or body.get("error") or not body:
        raise ValueError(f"is a request that failed: {excerpt(error, 100)}. Send it again.")
    usage = body.get("usage") or {}
    if "choices" in body:
        choices = body["choices"]
        tokens = usage.get("completion_tokens") if len(choices) == 1 else None
        said = [
            _response(
                one.get("message") or {"content": one["text"]}, one.get("finish_reason"), tokens
            )
            for one in choices
        ]
    else:  # The Responses API.
        parts = [p for item in body["output"] if item["type"] == "message" for p in item["content"]]
        reason = (body.get("incomplete_details") or {}).get("reason", body.get("status"))
        said = [_response({"content": parts}, reason, usage.get("output_tokens"))]
    if not said:
        raise ValueError("has no response. Send its request again.")
    return [line | {"id": line["custom_id"]} | each for each in said]


def _response(message: Values, stop_reason: str | None, tokens: int | None) -> Values:
    text, reasoning = text_and_reasoning(message.get("content") or message.get("refusal") or "")
    return {
        "response": text,
        "reasoning": reasoning or reasoning_of(message),
        "tokens": tokens,
        "truncated": stop_reason and stop_reason in _CUT_OFF,
    }


def _metadata(values: Values) -> Values:
    """What an audit may be grouped by, and no reader takes for a field."""
    return {
        name: value
        for name, value in values.items()
        if not (isinstance(value, dict | list) or plain_name(name) in KNOWN or role_of(name))
    }


_READERS: dict[str, Callable[[Values], list[Values]]] = {
    LM_EVAL: _lm_eval,
    INSPECT: _inspect,
    OPENAI_BATCH: _openai_batch,
}
