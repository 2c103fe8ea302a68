"""Rows as responses. A row may hold several: a list of samples, or a column for each model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from refine_core.data.columns.fields import Fields, is_blank
from refine_core.data.columns.names import plain_name
from refine_core.data.columns.unread import check_problem, role_of
from refine_core.data.formats.rows import UnclearError
from refine_core.data.layouts.conversations import are_turns, decoded, last_reply, read_turns
from refine_core.data.layouts.problems import has_reply_as_gold, problem_in, require_gold
from refine_core.data.layouts.tool_calls import with_tools
from refine_core.data.records import Problem, Response, transcript
from refine_core.data.remarks import remark
from refine_core.errors import InputError, excerpt

MODEL_COLUMN = "answered_by"
CONFIDENCE_GIVEN = "confidence_given"
"""In an audit's line, whether `confidence` came with the data and not from the response."""
EPISODE = "episode"
"""In an audit's line, the `turns` and any `fault` of an episode with tools."""
_TEXT_KEYS = ("response", "solution")
_NO_MODEL = re.compile(
    r"(?:\w*_)?(?:info|meta|metadata|extras?|doc|data|answer|solution)|reward_model"
)
_TRUTHS = dict.fromkeys(("true", "1", "1.0", "yes", "y", "t"), True)
_TRUTHS |= dict.fromkeys(("false", "0", "0.0", "no", "n", "f"), False)
_CONFIDENCE = re.compile(r"(\d*[.,]?\d+(?:e-\d+)?) ?(?:(%)|(?:/|out of) ?([1-9]\d{0,2}))?")
_HOW_TO_WRITE = "Write each as 0.9, 90% or 9/10, or leave the column out with --column confidence=."


def read_responses(fields: Fields, number: int) -> list[Response]:
    problem = problem_in(fields, number)
    if is_audited(fields.row.values):
        return _responses_to(fields, problem)
    require_gold(fields, problem)
    problem = replace(problem, columns=with_tools(fields))
    responses = _responses_to(fields, problem)
    check_problem(fields, problem, is_answered=True)
    return responses


def is_own_gold(fields: Fields, response: Response) -> bool | None:
    """For a gold that was taken from a reply or a solution: whether that may be this response."""
    if response.gold is None or fields.column("gold"):
        return None
    reply = last_reply(fields) if has_reply_as_gold(fields) else None
    source = reply["content"] if reply else fields.optional_text("solution") or ""
    if not reply and source == response.gold:
        return None
    source, said = (text.rpartition("</think>")[2].strip() for text in (source, response.response))
    return source.startswith(said) or said.startswith(source)  # One may have kept an end token.


def _responses_to(fields: Fields, problem: Problem) -> list[Response]:
    if not (fields.column("response") or fields.column("samples")):
        if (reply := last_reply(fields)) and not (problem.gold and has_reply_as_gold(fields)):
            return [_single(fields, problem, reply["content"].strip())]
        if not (models := _by_model(fields.row.values)):
            raise fields.missing("response")
        return [
            Response.to(replace(problem, columns={**problem.columns, MODEL_COLUMN: name}), text)
            for name, text in models.items()
        ]
    if len(texts := _texts(fields)) == 1:
        return [_single(fields, problem, texts[0])]
    for field in ("reasoning", "confidence"):
        if not is_blank(fields.value(field)):
            raise fields.error(field, "stands beside several responses. Give each a row.")
    return [Response.to(problem, text) for text in texts]


def is_audited(columns: Mapping[str, Any]) -> bool:
    """Whether a row is a line of an audit's responses.jsonl."""
    return columns.get("rules") in ("strict", "upstream") and isinstance(
        columns.get("scores"), dict
    )


def episode_in(line: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a response that an audit's line has for its episode."""
    if not (episode := is_audited(line) and line.get(EPISODE)):
        return {}
    try:
        turns = tuple(episode["turns"])
        transcript(turns)
        return {"turns": turns, "fault": episode["fault"] and str(episode["fault"])}
    except (KeyError, TypeError, AttributeError):
        cause = f"The {EPISODE} of the response {excerpt(line.get('id'))} is damaged."
        raise InputError(f"{cause} Run the audit again.") from None


def _single(fields: Fields, problem: Problem, text: str) -> Response:
    tokens = re.fullmatch(r"(\d{1,15})(?:\.0)?", str(fields.value("tokens")))
    is_given = problem.columns.get(CONFIDENCE_GIVEN) or not is_audited(problem.columns)
    return Response.to(
        problem,
        text,
        reasoning=fields.optional_text("reasoning"),
        tokens=int(tokens[1]) if tokens else None,
        truncated=_truncated(fields),
        confidence=_confidence(fields) if is_given else None,
        **episode_in(problem.columns),
    )


def _truncated(fields: Fields) -> bool | None:
    if is_blank(value := fields.value("truncated")):
        return None
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise fields.error("truncated", f"is {excerpt(value)}. Write true or false, or 1 or 0.")
    return truth


def _confidence(fields: Fields) -> float | None:
    """A bare number stays as it is, until `with_one_scale` has seen the whole column."""
    if (text := fields.optional_text("confidence")) is None:
        return None
    if found := _CONFIDENCE.fullmatch(text.lower()[:40]):
        scale = 100 if found[2] else int(found[3] or 0)
        if (number := float(found[1].replace(",", "."))) <= (scale or 100):
            return round(number / (scale or 1), 12)
    raise UnclearError(str(fields.error("confidence", f"is {excerpt(text)}. {_HOW_TO_WRITE}")))


def has_bare_confidence(fields: Fields, response: Response) -> bool:
    return response.confidence is not None and not re.search(
        "[%/o]", str(fields.value("confidence"))
    )


def with_one_scale(responses: list[Response], bare: Sequence[int], path: str) -> None:
    """The largest bare confidence tells whether all are out of 1, of 10 or of 100."""
    if (largest := max((responses[i].confidence or 0 for i in bare), default=0)) <= 1:
        return
    # Beside a 95, a 0.95 is hardly a percentage.
    if largest <= 5 or any(0 < (responses[i].confidence or 0) < 1 for i in bare):
        raise InputError(
            f"{path}: the confidences reach {largest:g}, of an unknown scale. {_HOW_TO_WRITE}"
        )
    scale = 10 if largest <= 10 else 100
    remark(f"{path}: the confidences reach {largest:g}, and are read as out of {scale}.")
    for i in bare:
        responses[i] = replace(responses[i], confidence=(responses[i].confidence or 0) / scale)


def check_samples(responses: Sequence[Response], places: Sequence[str]) -> None:
    """Refuse one id on different problems: their answers would be pooled."""
    first: dict[str, tuple[Response, str]] = {}
    for response, place in zip(responses, places, strict=True):
        other, other_place = first.setdefault(str(response.id), (response, place))
        if not 0 <= (response.confidence or 0) <= 1:
            raise InputError(
                f"{place}: the confidence is {response.confidence}. Give one from 0 to 1."
            )
        if (other.question, other.gold) != (response.question, response.gold):
            raise InputError(
                f"{place}: id {excerpt(response.id)} has another question or gold in "
                f"{other_place}. Rows with one id are samples of one problem: give it its own."
            )


def _texts(fields: Fields) -> list[str]:
    field = "response" if fields.column("response") else "samples"
    value = fields.value(field)
    if are_turns(decoded(value)):
        said = [turn for turn in read_turns(fields, field) if turn["role"] != "tool"]
        return [said[-1]["content"].strip()]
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
    texts = {
        name: _nested_text(value)
        for name, value in values.items()
        if not (role_of(name) or _NO_MODEL.fullmatch(plain_name(name)))
    }
    return {name: text for name, text in texts.items() if text is not None}
