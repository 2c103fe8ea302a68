"""Rows as problems, multiple-choice questions and conversations."""

import re
from string import ascii_uppercase

from refine_core.data.boxes import last_box
from refine_core.data.chat import (
    assistant_turn,
    complete_turns,
    read_prompt,
    read_reply,
    read_turns,
)
from refine_core.data.choices import own_stem, read_knowledge, read_options
from refine_core.data.fields import Fields
from refine_core.data.records import Choices, Conversation, Id, Problem, listing

_GSM8K_ANSWER = re.compile(r"(?:(?<!\S)####|(?<=\n)A:) *([^\s#].*)\Z")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")


def read_prompt_row(fields: Fields, number: int) -> Problem:
    """Read a problem whose gold may be absent."""
    gold, solution = gold_and_solution(fields)
    *context, last = [{"content": stem}] if (stem := own_stem(fields)) else read_prompt(fields)
    question = last["content"]
    if options := read_options(fields, question, gold):
        question = listing(options.question, options.texts, options.passage)
        gold = None if options.gold is None else ascii_uppercase[options.gold]
    id_ = row_id(fields, number)
    return Problem(id_, question, gold, solution, tuple(context), fields.row.values)


def read_problem(fields: Fields, number: int) -> Problem:
    problem = read_prompt_row(fields, number)
    if problem.gold is None:
        raise fields.missing("gold")
    return problem


def read_choices(fields: Fields, number: int) -> Choices:
    """A choice that is there twice counts once, since no model could tell the copies apart."""
    question = own_stem(fields) or fields.text("question")
    options = read_options(fields, question, gold_and_solution(fields)[0], expected=True)
    if options is None:
        raise fields.missing("choices")
    if options.gold is None:
        raise fields.missing("gold")
    texts = tuple(dict.fromkeys(options.texts))
    if len(texts) < 2:
        raise fields.error("choices", "all choices are the same. Give two that differ.")
    return Choices(
        row_id(fields, number),
        options.question,
        texts,
        texts.index(options.texts[options.gold]),
        read_knowledge(fields),
        options.passage,
        len(options.texts) - len(texts),
        fields.row.values,
    )


def read_asked(fields: Fields, number: int) -> Problem | Conversation:
    """Read a row of any training layout, for its prompt."""
    return (read_conversation if fields.column("messages") else read_prompt_row)(fields, number)


def read_conversation(fields: Fields, number: int) -> Conversation:
    if fields.column("messages"):
        turns, gold = read_turns(fields, "messages"), gold_and_solution(fields)[0]
    else:
        problem = read_prompt_row(fields, number)
        turns, gold = problem.prompt, problem.gold
        if fields.column("response") or not (problem.solution or gold):
            turns += read_reply(fields)
        else:
            turns.append(assistant_turn(fields, worked_answer(problem)))
    turns = complete_turns(fields, "messages", turns, "assistant")
    return Conversation(row_id(fields, number), tuple(turns), gold, fields.row.values)


def read_document(fields: Fields, number: int) -> list[str]:
    """General text. Corpora that are cut into lines have blank ones, which hold nothing."""
    if not fields.column("text"):
        raise fields.missing("text")
    return [text] if (text := fields.optional_text("text")) else []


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


def gold_and_solution(fields: Fields) -> tuple[str | None, str | None]:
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
