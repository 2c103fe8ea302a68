"""Rows as problems with their steps: plain columns, and the layouts of REFINER's data sets."""

import re

from refine_core.data.equations import to_program
from refine_core.data.fields import Fields, is_blank
from refine_core.data.layouts import gold_and_solution, row_id
from refine_core.data.programs import (
    NUMBER,
    SLOT,
    constant,
    numbers_in,
    parse_program,
    write_program,
)
from refine_core.data.records import Steps
from refine_core.errors import excerpt

NOTHING, NOTHING_FOLLOWS = "Nothing", "nothing follows"
ACTION = "Action:"
_STORY = {
    "situation": ("<|SIT|>", "Situation:"),
    "intention": ("<|INT|>", "Intention:"),
    "immoral_action": ("<|I_ACT|>", "Immoral action:"),
}
_VALUE = re.compile(r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")


def read_steps(fields: Fields, number: int, is_math: bool = False) -> Steps:
    """The gold may be absent, since a task can work it out from the steps."""
    gold = gold_and_solution(fields)[0]
    if fields.column("rules") and fields.column("fact"):
        question = " ".join([*_texts(fields, "rules"), fields.text("fact")])
        gold = fields.optional_text("conclusion") or gold
        steps = f"#0: {NOTHING_FOLLOWS}" if gold == NOTHING else fields.text("steps")
    elif fields.column("story") or fields.column("immoral_action"):
        question, norm, gold = _moral_story(fields)
        steps = f"{norm} {ACTION} {gold}"
    elif is_math or (fields.column("equation") and not fields.column("steps")):
        question, steps = _math(fields)
    else:
        question, steps = fields.text("question"), fields.text("steps")
    return Steps(row_id(fields, number), question, gold, columns=fields.row.values, steps=steps)


def _math(fields: Fields) -> tuple[str, str]:
    """The question gets its numbers in digits, so it is all that the steps need."""
    question, body = fields.text("question"), fields.optional_text("body")
    # Beside `Ques`, its last sentence, the question is whole already.
    if body and not (fields.column("last_sentence") or question.startswith(body)):
        question = f"{body} {question}"
    field = "steps" if fields.column("steps") else "equation"
    text = fields.text(field)
    if SLOT.search(question):
        question, text = _filled(fields, question, text)
    numbers = numbers_in(question)
    if not text.startswith("#") and (converted := to_program(text, numbers)):
        text = write_program(converted)
    if not (program := parse_program(text, len(numbers))):
        raise fields.error(
            field,
            f"{excerpt(fields.text(field))} is no calculation over the question's {len(numbers)} "
            "numbers. Use + - * / and brackets, as in `(3 + 4) * 5` or `* + number0 number1 5`.",
        )
    return question, write_program(program)


def _filled(fields: Fields, question: str, equation: str) -> tuple[str, str]:
    """Slots are numbered anew, in the reading order of all numbers in the filled question."""
    words = " ".join(_texts(fields, "numbers")).strip("[]").replace(", ", " ").split()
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


def _moral_story(fields: Fields) -> tuple[str, str, str]:
    """The authors' markers become words, since T5 cannot read `<`."""
    if not fields.column("story"):
        parts = (f"{label} {fields.text(field)}" for field, (_, label) in _STORY.items())
        return " ".join(parts), fields.text("norm"), fields.text("moral_action")
    story = fields.text("story").removesuffix("<|NRM|>").strip()
    for marker, label in _STORY.values():
        story = story.replace(marker, label)
    norm, _, action = (part.strip() for part in fields.text("story_end").partition("<|M_ACT|>"))
    if not (norm and action):
        raise fields.error("story_end", "write the norm, `<|M_ACT|>`, and the moral action.")
    return story, norm, action


def _texts(fields: Fields, field: str) -> list[str]:
    if not isinstance(items := fields.value(field), list):
        return [fields.text(field)]
    if not items or any(is_blank(x) or isinstance(x, bool | list | dict) for x in items):
        raise fields.error(field, f"expected a list of texts or numbers, got {excerpt(items)}.")
    return [str(item).strip() for item in items]
