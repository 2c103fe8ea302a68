"""Rows as responses. A row may hold several: a list of samples, or a column for each model."""

from collections.abc import Mapping, Sequence
from typing import Any

from refine_core.data.chat import are_turns, decoded, last_reply, read_turns
from refine_core.data.fields import Fields
from refine_core.data.layouts import read_problem
from refine_core.data.records import Response
from refine_core.errors import InputError, excerpt

MODEL_COLUMN = "answered_by"
_TEXT_KEYS = ("response", "solution")


def read_responses(fields: Fields, number: int) -> list[Response]:
    problem = read_problem(fields, number)
    asked, columns = (problem.id, problem.question, problem.gold), problem.columns
    if not (fields.column("response") or fields.column("samples")):
        if (reply := last_reply(fields)) is not None and fields.column("gold"):
            return [Response(*asked, reply.strip(), columns=columns)]
        if not (models := _by_model(columns)):
            raise fields.missing("response")
        return [
            Response(*asked, text, columns={**columns, MODEL_COLUMN: name})
            for name, text in models.items()
        ]
    texts, reasoning = _texts(fields), fields.optional_text("reasoning")
    if len(texts) > 1:
        if reasoning:
            raise fields.error("reasoning", "stands beside several responses. Give each a row.")
        return [Response(*asked, text, columns=columns) for text in texts]
    tokens, truncated = (str(fields.value(name)).lower() for name in ("tokens", "truncated"))
    count = int(tokens) if tokens.isdecimal() and len(tokens) < 16 else None
    is_cut = {"true": True, "false": False}.get(truncated)
    return [Response(*asked, texts[0], reasoning, count, is_cut, columns)]


def check_samples(responses: Sequence[Response], places: Sequence[str]) -> None:
    """Refuse one id on different problems: their answers would be pooled."""
    first: dict[str, tuple[Response, str]] = {}
    for response, place in zip(responses, places, strict=True):
        other, other_place = first.setdefault(str(response.id), (response, place))
        if (other.question, other.gold) != (response.question, response.gold):
            raise InputError(
                f"{place}: id {excerpt(response.id)} has another question or gold in "
                f"{other_place}. Rows with one id are samples of one problem: give it its own."
            )


def _texts(fields: Fields) -> list[str]:
    field = "response" if fields.column("response") else "samples"
    value = fields.value(field)
    if are_turns(decoded(value)):
        return [read_turns(fields, field)[-1]["content"].strip()]
    if field == "response" and not isinstance(value, list):
        nested = _nested_text(value)
        return [(fields.optional_text(field) or "") if nested is None else nested]
    items = decoded(value)
    if not (isinstance(items, list) and items and all(isinstance(item, str) for item in items)):
        raise fields.error(field, f"expected a list of one or more texts, got {excerpt(items)}.")
    return [item.strip() for item in items]


def _nested_text(value: Any) -> str | None:
    texts = [value.get(key) for key in _TEXT_KEYS] if isinstance(value, dict) else []
    return next((text.strip() for text in texts if isinstance(text, str)), None)


def _by_model(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: _nested_text(value) for name, value in values.items()}
    return {name: text for name, text in texts.items() if text is not None}
