"""Rows as problems, multiple-choice questions and conversations."""

import re
from string import ascii_uppercase

from refine_core.data.boxes import last_box
from refine_core.data.chat import (
    assistant_turn,
    complete_turns,
    decoded,
    last_reply,
    read_prompt,
    read_reply,
    read_turns,
)
from refine_core.data.choices import own_stem, read_knowledge, read_options, read_passage
from refine_core.data.fields import Fields, is_whole_text
from refine_core.data.numbers import with_decimal_point
from refine_core.data.parsing import LeftOut
from refine_core.data.records import Choices, Conversation, Id, Problem, listing
from refine_core.data.rows import option
from refine_core.errors import excerpt
from refine_core.user_code import is_own

_GSM8K_ANSWER = re.compile(r"(?:(?<!\S)####|(?<=\n)A:) *([^\s#].*)\Z")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n=]*=[^<>\n]*>>")
_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,14})(?:\.0)?")
_MOST_ANSWER_WORDS = 4
_VERDICTS = {"true": True, "false": False}


def read_prompt_row(fields: Fields, number: int) -> Problem:
    """Read a problem whose gold may be absent."""
    gold, solution = gold_and_solution(fields)
    *context, last = [{"content": stem}] if (stem := own_stem(fields)) else read_prompt(fields)
    question = last["content"]
    if not solution and (solution := last_reply(fields)) and not fields.column("gold"):
        marked = _GSM8K_ANSWER.search(solution)
        gold = marked[1].strip() if marked else _answer_in(solution)
    if options := read_options(fields, question, gold):
        question = listing(options.question, options.texts, options.passage)
        gold = None if options.gold is None else ascii_uppercase[options.gold]
    elif (passage := read_passage(fields)) and passage not in question:
        question, origin = f"{passage}\n{question}", fields.row.origin
        if "passage" not in origin.source.columns:
            how = option(origin.source, "column passage=", "columns: {passage: ''}")
            said = f"the column {fields.column('passage')!r} is put before each question"
            origin.remark_once("passage", f"{origin.name}: {said}. To leave it out, give {how}.")
    id_ = row_id(fields, number)
    return Problem(id_, question, gold, solution, tuple(context), fields.columns)


def read_problem(fields: Fields, number: int) -> Problem:
    """The user's own scorer may judge by other columns than a gold."""
    problem = read_prompt_row(fields, number)
    if problem.gold is None and not is_own(fields.scorer):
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
        fields.columns,
    )


def read_asked(fields: Fields, number: int) -> Problem | Conversation:
    """Read a row of any training layout, for its prompt."""
    return (read_conversation if fields.column("messages") else read_prompt_row)(fields, number)


def read_conversation(fields: Fields, number: int) -> Conversation:
    if verdict_of(fields) is False:
        raise LeftOut("are left out, as their label says that the reply is bad")
    if fields.column("messages"):
        turns, gold = read_turns(fields, "messages"), gold_and_solution(fields)[0]
    elif fields.column("text") and not any(map(fields.column, ("question", "instruction"))):
        cause = (
            "is plain text, with no reply to learn. Give `messages`, or `prompt` and `response`."
        )
        raise fields.error("text", cause)
    else:
        problem = read_prompt_row(fields, number)
        turns, gold = problem.prompt, problem.gold
        if fields.column("step_labels") and fields.column("samples"):
            turns.append(assistant_turn(fields, _sound_steps(fields)))
        elif fields.column("response") or not (problem.solution or gold):
            turns += read_reply(fields)
        else:
            turns.append(assistant_turn(fields, worked_answer(problem)))
    turns = complete_turns(fields, "messages", turns, "assistant")
    return Conversation(row_id(fields, number), tuple(turns), gold, fields.columns)


def verdict_of(fields: Fields) -> bool | None:
    """The `label` of TRL's unpaired preferences, in a row that has one."""
    is_rated = fields.column("label") and fields.column("response") and not fields.column("gold")
    return _VERDICTS.get(str(fields.value("label")).strip().lower()) if is_rated else None


def _sound_steps(fields: Fields) -> str:
    """TRL's stepwise supervision."""
    steps, labels = decoded(fields.value("samples")), decoded(fields.value("step_labels"))
    if not (isinstance(steps, list) and steps and all(map(is_whole_text, steps))):
        raise fields.error("samples", f"expected a list of texts, got {excerpt(steps)}.")
    if not (isinstance(labels, list) and len(labels) == len(steps)):
        raise fields.error("step_labels", f"expected a list of {len(steps)}, one for each step.")
    if not all(labels):
        raise LeftOut("are left out, as a step is labelled wrong")
    return "\n\n".join(step.strip() for step in steps)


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
    """A whole number is one id, whether a file holds it as a number or as text."""
    text = fields.optional_text("id")
    whole = text and _WHOLE_NUMBER.fullmatch(text)
    return int(whole[1]) if whole else text or number


def gold_and_solution(fields: Fields) -> tuple[str | None, str | None]:
    gold, solution = fields.optional_text("gold"), fields.optional_text("solution")
    for text in (gold, solution):
        if text and (marked := _GSM8K_ANSWER.search(text)):
            if gold is None or text is gold:
                gold = marked[1].strip()
            if solution is None or text is solution:
                solution = _CALCULATOR_NOTE.sub("", text[: marked.start()]).strip() or None
    if solution and not fields.column("gold"):
        gold = gold or _answer_in(solution)
        solution = None if solution == gold else solution
    return gold and with_decimal_point(gold, fields), solution


def _answer_in(solution: str) -> str | None:
    """Its last box, or itself if it is a bare answer and no calculation."""
    is_short = len(solution.split(maxsplit=_MOST_ANSWER_WORDS)) <= _MOST_ANSWER_WORDS
    is_bare = is_short and not re.search(r"\n|[\d)] *=|\w\s.*[.!]\Z", solution[:200])
    return last_box(solution) or (solution if is_bare else None)
