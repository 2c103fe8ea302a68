"""Rows as problems with their steps: plain columns, and the layouts of REFINER's data sets."""

from refine_core.data.columns.fields import Fields
from refine_core.data.columns.unread import check_problem
from refine_core.data.layouts.problems import gold_and_solution, row_id
from refine_core.data.layouts.word_problems import texts_of, whole_problem, whole_question
from refine_core.data.math.equations import to_program
from refine_core.data.math.programs import numbers_in, parse_program, write_program
from refine_core.data.records import Steps
from refine_core.errors import excerpt

NOTHING, NOTHING_FOLLOWS = "Nothing", "nothing follows"
ACTION = "Action:"
_STORY = {
    "situation": ("<|SIT|>", "Situation:"),
    "intention": ("<|INT|>", "Intention:"),
    "immoral_action": ("<|I_ACT|>", "Immoral action:"),
}


def read_steps(fields: Fields, number: int, is_math: bool = False) -> Steps:
    """The gold may be absent, since a task can work it out from the steps."""
    gold = gold_and_solution(fields)[0]
    if fields.column("rules") and fields.column("fact"):
        question = " ".join([*texts_of(fields, "rules"), fields.text("fact")])
        gold = fields.optional_text("conclusion") or gold
        steps = f"#0: {NOTHING_FOLLOWS}" if gold == NOTHING else fields.text("steps")
    elif fields.column("story") or fields.column("immoral_action"):
        question, norm, gold = _moral_story(fields)
        steps = f"{norm} {ACTION} {gold}"
    elif is_math or (fields.column("equation") and not fields.column("steps")):
        question, steps = _math(fields)
    else:
        question, steps = whole_question(fields), fields.text("steps")
    record = Steps(row_id(fields, number), question, gold, columns=fields.columns, steps=steps)
    check_problem(fields, record)
    return record


def _math(fields: Fields) -> tuple[str, str]:
    field = "steps" if fields.column("steps") else "equation"
    question, text = whole_problem(fields, fields.text(field))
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
