"""Columns that a layout did not read, though they may belong to the prompt, the gold or the loss.

Such a column is refused by its name, unless it is empty or the record holds its content anyway.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from refine_core.data.columns.fields import Fields, is_empty
from refine_core.data.columns.names import FIELD_OF, plain_name
from refine_core.data.formats.rows import UnclearError
from refine_core.data.layouts.conversations import are_turns, decoded
from refine_core.data.math.boxes import last_box
from refine_core.data.records import Message, Problem
from refine_core.errors import excerpt
from refine_core.user_code.functions import is_own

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
        rf"|{_OWNER}(?:description|statement|msg|content)|system|preamble|question_stem"
        r"|(?:source|pre|post)_text|(?:source|starter)_code|code_context|search_results|chunks"
        r"|custom_instructions|chat_template_kwargs"
        rf"|(?:chat_|conversation_)?history|dialog(?:ue)?|ctxs?|{_CHOICE}"
    ),
    # These also name ids and categories, which are one word.
    _MAYBE_PROMPT: (
        r"(?:article|document|story|scenario|background|table|schema|statement|content|code|rule"
        rf"|snippet|evidence|excerpt|transcript|claim|caption|constraint|prefix|tool|function)s?{_FORM}"
    ),
    "gold": (
        r"(?:target|gold|gt|ground_?truth|ideal|answer_?key|expected(?:_output|_result|_response)?"
        r"|(?:reference|ref|true|gt|golden|gold|correct|right|target|ground_truth)_(?:answer|label)"
        r"|correct_(?:option|choice))s?"
    ),
    _MAYBE_GOLD: r"labels?|references?|answers|correct|output",
}
_CHOICE_LETTER = re.compile(r"(?m)^\([A-Z]\) ")
_REPLY = re.compile(
    r"response|completion|output|reply|reasoning(?:_content|_trace)?|thinking|thoughts?"
    r"|(?:complex_|long_)?cot|chain_of_thought|rationale"
)
_WEIGHT = re.compile(r"(?:(?:sample|example|loss|turn)_)?weights?|(?:step_)?loss_(?:mask|scale)s?")
_GRADE = re.compile(
    r"(?:is_)?(?:correct|good|desirable|accepted|chosen|valid|trainable|passed|success)"
    r"|label|kto_tag|train|loss|verdict|thumbs_up|reward|score|rating|exact_match"
)
BAD_GRADE = re.compile(r"(?i)false|no|bad|wrong|incorrect|rejected|undesirable|0(?:\.0*)?|-[\d.]+")


class UnreadColumnError(UnclearError):
    """The row fits its layout, but for one column."""


def check_problem(fields: Fields, problem: Problem, is_answered: bool = False) -> None:
    """With `is_answered`, the model has had its prompt, and a column may hold that whole."""
    check_prompt(fields, problem.prompt, is_answered)
    check_gold(fields, problem)


def check_gold(fields: Fields, problem: Problem) -> None:
    if problem.gold is None or is_own(fields.scorer) or fields.is_chosen("gold"):
        return
    rivals = dict(_unread(fields, "gold"))
    if not fields.column("gold"):
        weaker = dict(_unread(fields, _MAYBE_GOLD))
        if fields.column("solution"):  # Beside it, a label in words is a category.
            rivals |= {k: x for k, x in weaker.items() if "label" in k and re.search(r"\d", str(x))}
        else:
            rivals |= weaker | _inner_golds(fields)
    for column, value in rivals.items():
        if [*_texts(value)] and not _agrees(fields, problem, value):
            cause = f"may be the gold, in place of {excerpt(problem.gold)}"
            raise _refusal(fields, column, value, cause, fields.how_to_choose("gold", column))


def _inner_golds(fields: Fields) -> dict[str, Any]:
    return {
        f"{column}.{key}": value
        for column, inner in _unread(fields)
        if isinstance(inner, dict)
        for key, value in inner.items()
        if role_of(key) == "gold" or FIELD_OF.get(plain_name(key)) == "gold"
    }


def check_prompt(fields: Fields, turns: Sequence[Message], is_answered: bool = False) -> None:
    for column, value in _unread(fields, "media", "tools", "prompt", _MAYBE_PROMPT):
        role = role_of(column)
        if isinstance(value, bool) or (role == _MAYBE_PROMPT and _is_tag(fields, column, value)):
            continue
        if role == "tools" and "tools" in fields.sought - fields.used.keys():
            use = fields.how_to_choose("tools", column) * ("call" not in plain_name(column))
            raise _refusal(fields, column, value, "may be tools for the model, or calls", use)
        if role in ("media", "tools"):
            raise _refusal(
                fields, column, value, f"may be {role} for the model, but only text is read"
            )
        parts = [*_texts(value)]
        if _holds(_contents(turns), parts):
            continue
        asked = next(turn["content"] for turn in reversed(turns) if turn["role"] == "user")
        has_question = _holds(parts, _CHOICE_LETTER.sub("", asked).split("\n"))
        is_whole_row = plain_name(column) == "text" and _holds_answer(fields, parts)
        if not (has_question and (is_answered or is_whole_row)):
            use = _how_to_prompt(fields, column, has_question)
            raise _refusal(
                fields, column, value, "may be part of the prompt, but is not in it", use
            )


def check_reply(fields: Fields, turns: Sequence[Message] = ()) -> None:
    """For a row whose reply is learnt or believed. `turns` are all that is learnt."""
    column = fields.used.get("question") if turns and fields.column("instruction") else None
    if column and turns[-1]["content"] and turns[-2]["content"].endswith(turns[-1]["content"]):
        cause = "ends with the reply, so it is the whole row and no prompt"
        raise _refusal(fields, column, turns[-2]["content"], cause)
    for column, value in _unread(fields):
        name, text = plain_name(column), str(value).strip()
        if _WEIGHT.fullmatch(name) and text.lower() not in ("1", "1.0", "true"):
            cause = "may weigh the row, but rows count alike. A `weight` of 0 goes in a turn"
            raise _refusal(fields, column, value, cause)
        if _GRADE.fullmatch(name) and BAD_GRADE.fullmatch(text) and not fields.is_chosen("label"):
            use = "As the label, it leaves such rows out. " + fields.how_to_choose("label", column)
            raise _refusal(fields, column, value, "may say that the reply is bad", use)
        if turns and _REPLY.fullmatch(name) and not _holds(_contents(turns), _texts(value, True)):
            raise _refusal(fields, column, value, "may be part of the reply, but is not in it")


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


def _how_to_prompt(fields: Fields, column: str, has_question: bool) -> str:
    """Only a field that this layout looks for, and that has no column yet, can take it."""
    if re.fullmatch(_CHOICE, plain_name(column)):
        return "Choices in columns A, B and so on need a capital letter as the gold."
    if column == fields.column("messages") and "question" in fields.used:
        return f"To ask with these turns, ignore the column {fields.used['question']!r} instead."
    is_order = re.search("sys|instruction|preamble", plain_name(column))
    field = "system" if is_order else "passage"
    if has_question and "question" in fields.used:
        field = "question"
    elif field not in fields.sought or field in fields.used:
        return "Write it into the prompt."
    value = fields.row.values[column]
    parts = value if field == "passage" and isinstance(value, list) else [decoded(value)]
    is_text = field == "question" or all(isinstance(part, str) for part in parts)
    return f"It can be the {field}. {fields.how_to_choose(field, column)}" if is_text else ""


def _refusal(fields: Fields, column: str, value: Any, cause: str, use: str = "") -> UnclearError:
    outer = column if column in fields.row.values else column.rpartition(".")[0]
    parts = [f"{excerpt(value, 40)} {cause}.", use, fields.how_to_ignore(outer)]
    return UnreadColumnError(str(fields.row.error(column, " ".join(filter(None, parts)))))


def _is_tag(fields: Fields, column: str, value: Any) -> bool:
    """One word; or a model's samples, which some harnesses call `code`."""
    if isinstance(value, dict | list):
        return column == fields.column("samples")
    return not re.search(r"[\s(=;]|[^\0-\x7f]{8}", str(value).strip())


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
    elif not (is_empty(value) or isinstance(value, bool)):
        yield str(value)


def _contents(turns: Sequence[Message]) -> list[str]:
    return [turn["content"] for turn in turns]


def _holds(texts: Iterable[str], parts: Iterable[str]) -> bool:
    """A short part must stand alone: 1 is not in 10."""
    whole = _squeezed(" ".join(texts))
    return all(
        re.search(rf"(?a)(?<!\w){re.escape(part)}(?!\w)", whole)
        if 0 < len(part) < 12
        else part in whole
        for part in map(_squeezed, parts)
    )


def _holds_answer(fields: Fields, texts: Sequence[str]) -> bool:
    named = ("response", "gold", "solution", "messages", "chosen")
    answers = ([*_texts(fields.peek(field), whole=True)][-1:] for field in named)
    return any(answer and _holds(texts, answer) for answer in answers)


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
