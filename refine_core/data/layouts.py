"""Rows as problems and conversations."""

import random
import re
from string import ascii_uppercase

from refine_core.data.boxes import last_box
from refine_core.data.chat import (
    assistant_turn,
    complete_turns,
    decoded,
    read_prompt,
    read_reply,
    read_turns,
)
from refine_core.data.fields import Fields, is_blank
from refine_core.data.records import Conversation, Id, Problem
from refine_core.errors import excerpt

_GSM8K_ANSWER = re.compile(r"(?:(?<!\S)####|(?<=\n)A:) *([^\s#].*)\Z")
_WRONG_CHOICE = re.compile(r"incorrect answer \d", re.IGNORECASE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")


def read_prompt_row(fields: Fields, number: int) -> Problem:
    """Read a problem whose gold may be absent."""
    *context, last = read_prompt(fields)
    question = last["content"]
    gold, solution = _gold_and_solution(fields)
    if not is_blank(fields.value("choices")):
        question, gold = _with_choices(fields, question, gold)
    elif fields.column("right_choice") and _wrong_choices(fields):
        question, gold = _with_shuffled_choices(fields, question)
    id_ = row_id(fields, number)
    return Problem(id_, question, gold, solution, tuple(context), fields.row.values)


def read_problem(fields: Fields, number: int) -> Problem:
    problem = read_prompt_row(fields, number)
    if problem.gold is None:
        raise fields.missing("gold")
    return problem


def read_asked(fields: Fields, number: int) -> Problem | Conversation:
    """Read a row of any training layout, for its prompt."""
    return (read_conversation if fields.column("messages") else read_prompt_row)(fields, number)


def read_conversation(fields: Fields, number: int) -> Conversation:
    if fields.column("messages"):
        turns, gold = read_turns(fields, "messages"), _gold_and_solution(fields)[0]
    else:
        problem = read_prompt_row(fields, number)
        turns, gold = problem.prompt, problem.gold
        if fields.column("response") or not (problem.solution or gold):
            turns += read_reply(fields)
        else:
            turns.append(assistant_turn(fields, worked_answer(problem)))
    turns = complete_turns(fields, "messages", turns, "assistant")
    return Conversation(row_id(fields, number), tuple(turns), gold, fields.row.values)


def worked_answer(problem: Problem) -> str:
    """Return the solution, ending in a boxed answer."""
    if problem.solution is None:
        return problem.gold or ""
    if problem.gold is None or last_box(problem.solution):
        return problem.solution
    return f"{problem.solution}\nThe answer is \\boxed{{{problem.gold}}}."


def row_id(fields: Fields, number: int) -> Id:
    value = fields.value("id")
    return value if type(value) is int else fields.optional_text("id") or number


def _gold_and_solution(fields: Fields) -> tuple[str | None, str | None]:
    gold, solution = fields.optional_text("gold"), fields.optional_text("solution")
    if gold and fields.row.decimal_comma and re.fullmatch(r"-?\d+,\d+", gold):
        raise fields.error(
            "gold",
            f"in a file with semicolons, {gold} could be a decimal, a large number or a list. "
            "Write decimals with a point, large numbers with no separator, and lists as `1, 2`.",
        )
    for text in (gold, solution):
        if text and (marked := _GSM8K_ANSWER.search(text)):
            if gold is None or text is gold:
                gold = marked[1].strip()
            if solution is None or text is solution:
                solution = _CALCULATOR_NOTE.sub("", text[: marked.start()]).strip() or None
    if solution and not fields.column("gold"):
        gold = gold or last_box(solution)
    return gold, solution


def _with_choices(fields: Fields, question: str, gold: str | None) -> tuple[str, str | None]:
    """List the choices under the question, and make the gold a letter."""
    choices = decoded(fields.value("choices"))
    if not (
        isinstance(choices, list)
        and 2 <= len(choices) <= len(ascii_uppercase)
        and all(isinstance(choice, str | int | float) for choice in choices)
    ):
        raise fields.error("choices", f"expected a list of 2 to 26 texts, got {excerpt(choices)}.")
    texts = [str(choice).strip() for choice in choices]
    letters = list(ascii_uppercase[: len(texts)])
    question = _listing(question, texts)
    if gold is None or gold in letters:
        return question, gold
    # A typed number beside choices that are text is an index, as in MMLU.
    only_index = type(fields.value("gold")) is int and all(isinstance(c, str) for c in choices)
    readings = {i for i, text in enumerate(texts) if text == gold and not only_index}
    if gold.isdecimal() and int(gold) < len(texts):
        readings.add(int(gold))
    if len(readings) == 1:
        return question, letters[readings.pop()]
    raise fields.error(
        "gold", f"{excerpt(gold)} does not name one choice. Give its letter, A to {letters[-1]}."
    )


def _with_shuffled_choices(fields: Fields, question: str) -> tuple[str, str]:
    """GPQA's layout. The order follows from the question, so that every audit asks alike."""
    texts = [fields.text("right_choice"), *_wrong_choices(fields)]
    order = random.Random(question).sample(range(len(texts)), len(texts))
    return _listing(question, [texts[i] for i in order]), ascii_uppercase[order.index(0)]


def _wrong_choices(fields: Fields) -> list[str]:
    values = fields.row.values
    names = [name for name in values if _WRONG_CHOICE.fullmatch(name.strip())]
    for name in names:
        if is_blank(values[name]):
            raise fields.row.error(name, "is empty. Fill it in, or remove the row.")
    return [str(values[name]).strip() for name in sorted(names)]


def _listing(question: str, texts: list[str]) -> str:
    lines = (f"({letter}) {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))
    return "\n".join([question, *lines])
