"""The kinds of record: how each is read, and how it is written so that it reads back alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refine_core.data.columns.fields import Fields
from refine_core.data.layouts import problems
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.responses import read_responses
from refine_core.data.layouts.steps import read_steps
from refine_core.data.parsing import Layout
from refine_core.data.records import Choices, Message, Preference, Problem, Response

Values = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    layout: Callable[[], Layout[Any]]
    write: Callable[[Any], Values]
    used_by: str


def _optional(record: object, *names: str) -> Values:
    return {n: value for n in names if (value := getattr(record, n)) not in (None, "", ())}


def context_columns(turns: Sequence[Message]) -> Values:
    texts = [turn["content"] for turn in turns if turn["role"] != "system"]
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    history = [*zip(texts[::2], texts[1::2], strict=True)]
    return ({"system": system[0]} if system else {}) | ({"history": history} if history else {})


def _problem(record: Problem) -> Values:
    asked = {"id": record.id, "question": record.question}
    return asked | _optional(record, "gold", "solution") | context_columns(record.context)


def _response(record: Response) -> Values:
    own = {name: getattr(record, name) for name in ("id", "question", "gold", "response")}
    more = _optional(record, "reasoning", "tokens", "truncated", "confidence")
    return own | more | context_columns(record.context)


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
    "preferences": Kind(PreferenceReader, _preference, "hindsight, check-judge"),
    "responses": Kind(lambda: read_responses, _response, "grade, audit --responses"),
    "steps": Kind(
        lambda: read_steps, lambda record: _problem(record) | {"steps": record.steps}, "refiner"
    ),
    "choices": Kind(lambda: problems.read_choices, _choices, "crystal"),
    "problems": Kind(lambda: problems.read_problem, _problem, "refine, grpo, ppo, audit --data"),
    "conversations": Kind(
        lambda: problems.read_conversation,
        lambda record: {"id": record.id, "messages": record.messages} | _optional(record, "gold"),
        "sft",
    ),
    "prompts": Kind(lambda: problems.read_prompt_row, _problem, "grpo and ppo with own rewards"),
    "text": Kind(lambda: _read_text, dict, "hindsight.general_text"),
}
