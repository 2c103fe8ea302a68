"""Columns that a layout did not read, though they may belong to the prompt, the gold or the loss.

Such a column is refused by its name, unless it is empty or the record holds its content anyway.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from refine_core.data.boxes import last_box
from refine_core.data.chat import are_turns, decoded
from refine_core.data.fields import Fields, is_empty
from refine_core.data.names import FIELD_OF, plain_name
from refine_core.data.records import Message, Problem
from refine_core.data.rows import UnclearError
from refine_core.errors import excerpt
from refine_core.user_code import is_own

_MAYBE_PROMPT, _MAYBE_GOLD = "prompt, if several words", "gold, if there is no other"
_OWNER = "(?:(?:system|sys|user|task|problem|question|extra|additional|retrieved|input|sql)_)"
_CHOICE = "(?:choice|option|answer)_?[a-e]|op[a-e]|c"
"""Columns a and b alone may be operands."""
_FORM = r"(?:_(?:text|str|body|[ab])|_?\d+)?"
# Patterns for a column's plain name, by what it may be. The first that fits counts.
_ROLES = {
    "media": (
        rf"{_OWNER}?(?:image|img|picture|photo|figure|diagram|audio|video|attachment)s?"
        r"(?:_(?:url|path|file|bytes|base64)s?|_?\d+)?"
    ),
    "tools": r"(?:available_)?(?:tool|function)(?:s|_(?:call|definition|schema|spec)s?)",
    "prompt": (
        rf"{_OWNER}?(?:question|problem|prompt|query|instruction|input|context|passage|paragraph"
        rf"|body|text|premise|hypothesis|sentence|hint|message|conversation|choice|option)s?{_FORM}"
        rf"|{_OWNER}(?:description|statement|msg|content)|system|preamble|source_text|question_stem"
        rf"|(?:chat_|conversation_)?history|dialog(?:ue)?|starter_code|ctxs?|{_CHOICE}"
    ),
    # These also name ids and categories, which are one word.
    _MAYBE_PROMPT: (
        r"(?:article|document|story|scenario|background|table|schema|statement|content|code"
        rf"|snippet|evidence|excerpt|transcript|claim|constraint|prefix|tool|function)s?{_FORM}"
    ),
    "gold": (
        r"(?:target|gold|gt|ground_?truth|ideal|answer_?key|expected(?:_output|_result|_response)?"
        r"|(?:reference|ref|true|gt|golden|gold|correct|right|target|ground_truth)_(?:answer|label)"
        r"|correct_(?:option|choice))s?"
    ),
    _MAYBE_GOLD: r"labels?|references?|answers|correct|output",
}
_REPLY = re.compile(
    r"response|completion|output|reply|reasoning(?:_content|_trace)?|thinking|thoughts?"
    r"|cot|chain_of_thought|rationale"
)
_WEIGHT = re.compile(r"(?:(?:sample|example|loss|turn)_)?weights?|(?:step_)?loss_(?:mask|scale)s?")
_GRADE = re.compile(
    r"(?:is_)?(?:correct|good|desirable|accepted|chosen|valid|trainable|passed|success)"
    r"|label|kto_tag|train|loss|verdict|thumbs_up|reward|score|rating|exact_match"
)
BAD_GRADE = re.compile(
    r"(?i)false|no|bad|wrong|incorrect|rejected|undesirable|0(?:\.0*)?|-\d*\.?\d+"
)


class UnreadColumnError(UnclearError):
    """The row fits its layout, but for one column."""


def check_problem(fields: Fields, problem: Problem, is_answered: bool = False) -> None:
    """With `is_answered`, the model has had its prompt, and a column may hold that whole."""
    check_prompt(fields, problem.prompt, is_answered)
    check_gold(fields, problem)


def check_gold(fields: Fields, problem: Problem) -> None:
    if problem.gold is None or is_own(fields.scorer) or fields.is_chosen("gold"):
        return
    has_own = fields.column("gold") or fields.column("solution")
    for column, value in _unread(fields, "gold", *[_MAYBE_GOLD] * (not has_own)):
        if not (isinstance(value, bool) or _agrees(fields, problem, value)):
            use = fields.how_to_choose("gold", column)
            raise _refusal(
                fields, column, f"may be the gold, in place of {excerpt(problem.gold)}", use
            )


def check_prompt(fields: Fields, turns: Sequence[Message], is_answered: bool = False) -> None:
    for column, value in _unread(fields, "media", "tools", "prompt", _MAYBE_PROMPT):
        role = role_of(column)
        if isinstance(value, bool) or (role == _MAYBE_PROMPT and _is_tag(fields, column, value)):
            continue
        if role in ("media", "tools"):
            raise _refusal(fields, column, f"may be {role} for the model, but only text is read")
        parts = [*_texts(value)]
        may_be_rendering = is_answered or plain_name(column) == "text"
        asked = next(turn["content"] for turn in reversed(turns) if turn["role"] == "user")
        is_rendering = may_be_rendering and _squeezed(asked) in _squeezed(" ".join(parts))
        if not (is_rendering or _holds(turns, parts)):
            cause = "may be part of the prompt, but is not in it"
            raise _refusal(fields, column, cause, _how_to_prompt(fields, column))


def check_reply(fields: Fields, turns: Sequence[Message] = ()) -> None:
    """For a row whose reply is learnt or believed. `turns` are all that is learnt."""
    for column, value in _unread(fields):
        name, text = plain_name(column), str(value).strip()
        if _WEIGHT.fullmatch(name) and text.lower() not in ("1", "1.0", "true"):
            cause = "may weigh the row, but rows count alike. A `weight` of 0 goes in a turn"
            raise _refusal(fields, column, cause)
        if _GRADE.fullmatch(name) and BAD_GRADE.fullmatch(text) and not fields.is_chosen("label"):
            use = "As the label, it leaves such rows out. " + fields.how_to_choose("label", column)
            raise _refusal(fields, column, "may say that the reply is bad", use)
        if turns and _REPLY.fullmatch(name) and not _holds(turns, [*_texts(value, whole=True)]):
            raise _refusal(fields, column, "may be part of the reply, but is not in it")


@lru_cache(maxsize=1024)
def role_of(column: str) -> str | None:
    name = plain_name(column)
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, name)), None)


def _unread(fields: Fields, *roles: str) -> Iterator[tuple[str, Any]]:
    """Once the user has chosen a field's column, the field's other names are settled."""
    for column, value in fields.row.values.items():
        if (not roles or role_of(column) in roles) and column not in fields.used.values():
            field = FIELD_OF.get(plain_name(column), "")
            if not (
                is_empty(value) or (fields.is_chosen(field) and fields.column(field) != column)
            ):
                yield column, value


def _how_to_prompt(fields: Fields, column: str) -> str:
    """Only a field that this layout looks for, and that has no column yet, can take it."""
    if re.fullmatch(_CHOICE, plain_name(column)):
        return "Choices in columns A, B and so on need a capital letter as the gold."
    is_order = re.search("sys|instruction|preamble", plain_name(column))
    field = "system" if is_order else "passage"
    if FIELD_OF.get(plain_name(column)) == "question" and "question" in fields.used:
        field = "question"
    elif field not in fields.sought or field in fields.used:
        return "Write it into the prompt."
    value = fields.row.values[column]
    parts = value if field == "passage" and isinstance(value, list) else [decoded(value)]
    is_text = field == "question" or all(isinstance(part, str) for part in parts)
    return f"It can be the {field}. {fields.how_to_choose(field, column)}" if is_text else ""


def _refusal(fields: Fields, column: str, cause: str, use: str = "") -> UnclearError:
    value = excerpt(fields.row.values[column], 40)
    message = " ".join(filter(None, [f"{value} {cause}.", use, fields.how_to_ignore(column)]))
    return UnreadColumnError(str(fields.row.error(column, message)))


def _is_tag(fields: Fields, column: str, value: Any) -> bool:
    """One word; or a model's samples, which some harnesses call `code`."""
    if isinstance(value, dict | list):
        return column == fields.column("samples")
    return not re.search(r"[\s(]|[^\0-\x7f]{8}", str(value).strip())


def _texts(value: Any, whole: bool = False) -> Iterator[str]:
    """Of turns, their contents; the last reply only with `whole`."""
    if are_turns(value := decoded(value)) and all(isinstance(turn, dict) for turn in value):
        is_reply = value[-1].get("role", value[-1].get("from")) in ("assistant", "gpt")
        turns = value[:-1] if is_reply and not whole else value
        value = [turn.get("content", turn.get("value")) for turn in turns]
    if isinstance(value, dict):
        value = [part for key, part in value.items() if key not in ("type", "label")]
    if isinstance(value, list):
        yield from (text for part in value for text in _texts(part, whole))
    elif not is_empty(value):
        yield str(value)


def _holds(turns: Sequence[Message], parts: Sequence[str]) -> bool:
    shown = _squeezed(" ".join(turn["content"] for turn in turns))
    return all(_squeezed(part) in shown for part in parts)


def _agrees(fields: Fields, problem: Problem, value: Any) -> bool:
    """Whether it gives the gold again, as it is, worked out, or as the right choice's text."""
    given = [*_texts(fields.peek("gold")), problem.gold, problem.solution]
    answers = ((text, last_box(text) or text.rpartition("####")[2]) for text in _texts(value))
    return any(
        text.strip() in given
        or answer.strip() in given
        or f"({problem.gold}) {text.strip()}" in problem.question
        for text, answer in answers
    )


def _squeezed(text: str) -> str:
    return " ".join(text.split())
