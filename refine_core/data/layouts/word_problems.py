"""Word problems as SVAMP and MAWPS store them: in two parts, or with slots for their numbers."""

import re

from refine_core.data.columns.fields import Fields, is_blank
from refine_core.data.math.programs import NUMBER, SLOT, constant
from refine_core.errors import excerpt

_VALUE = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")


def whole_question(fields: Fields) -> str:
    question = fields.text("question")
    body = fields.optional_text("body")
    # Beside `Ques`, its last sentence, the question is whole already.
    if not body or fields.column("last_sentence") or question.startswith(body):
        return question
    return f"{body} {question}"


def whole_problem(fields: Fields, equation: str = "") -> tuple[str, str]:
    """The question gets its numbers in digits, so it is all that the equation needs."""
    question = whole_question(fields)
    return _filled(fields, question, equation) if SLOT.search(question) else (question, equation)


def _filled(fields: Fields, question: str, equation: str) -> tuple[str, str]:
    """Slots are numbered anew, in the reading order of all numbers in the filled question."""
    words = " ".join(texts_of(fields, "numbers")).strip("[]").replace(", ", " ").split()
    values = [constant(word) for word in words if _VALUE.fullmatch(word)]
    needed = 1 + max(int(slot) for slot in SLOT.findall(f"{question} {equation}"))
    if len(values) < max(len(words), needed):
        raise fields.error(
            "numbers",
            f"expected {needed} numbers with spaces between them, one for each `numberK`, "
            f"but got {excerpt(fields.value('numbers'))}.",
        )
    text, starts = "", dict[int, int]()
    for place, part in enumerate(SLOT.split(question)):
        if place % 2:
            starts.setdefault(int(part), len(text))
        text += values[int(part)] if place % 2 else part
    places = {found.span(): place for place, found in enumerate(NUMBER.finditer(text))}

    def moved(slot: re.Match[str]) -> str:
        start, value = starts.get(int(slot[1]), -1), values[int(slot[1])]
        place = places.get((start, start + len(value)))
        return value if place is None else f"number{place}"

    return text, SLOT.sub(moved, equation)


def texts_of(fields: Fields, field: str) -> list[str]:
    if not isinstance(items := fields.value(field), list):
        return [fields.text(field)]
    if not items or any(is_blank(x) or isinstance(x, bool | list | dict) for x in items):
        raise fields.error(field, f"expected a list of texts or numbers, got {excerpt(items)}.")
    return [str(item).strip() for item in items]
