"""Rows as problems, multiple-choice questions and conversations."""

import re
from dataclasses import replace
from string import ascii_uppercase

from refine_core.data.columns.code_tests import CODE_SCORER, tests_in
from refine_core.data.columns.fields import SWIFT_GOLD, Fields, is_whole_text
from refine_core.data.columns.table_golds import check_table_gold, with_decimal_point
from refine_core.data.columns.unread import (
    BAD_GRADE,
    check_gold,
    check_problem,
    check_prompt,
    check_reply,
)
from refine_core.data.gym import source as gym
from refine_core.data.layouts.choices import own_stem, read_knowledge, read_options, read_passage
from refine_core.data.layouts.conversations import (
    assistant_turn,
    complete_turns,
    decoded,
    ends_in_result,
    last_reply,
    read_prompt,
    read_reply,
    read_turns,
)
from refine_core.data.layouts.tool_calls import with_tools
from refine_core.data.layouts.word_problems import whole_question
from refine_core.data.math.boxes import last_box
from refine_core.data.parsing import LeftOut
from refine_core.data.records import CALLS, WEIGHT, Choices, Conversation, Id, Problem, listing
from refine_core.errors import excerpt
from refine_core.user_code.functions import is_own

_GSM8K_ANSWER = re.compile(r"(?:(?<!\S)####|(?<=\n)A:) *([^\s#].*)\Z")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n=]*=[^<>\n]*>>")
_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,14})(?:\.0)?")
_MOST_ANSWER_WORDS = 4


def problem_in(fields: Fields, number: int) -> Problem:
    """Read a problem whose gold may be absent, and leave its other columns unchecked."""
    gold, solution = gold_and_solution(fields)
    *context, last = [{"content": stem}] if (stem := own_stem(fields)) else read_prompt(fields)
    question = last["content"]
    if not solution and (reply := _good_reply(fields)):
        marked = _GSM8K_ANSWER.search(reply)
        answer = marked[1].strip() if marked else _answer_in(reply)
        gold = answer if has_reply_as_gold(fields) else gold
        # Beside a gold column, the reply is taken on trust. Elsewhere it may be a model's try.
        if answer == gold or fields.column("gold") not in (None, SWIFT_GOLD):
            solution = reply
    if fields.scorer == CODE_SCORER and not fields.column("gold"):
        gold = None  # A program has no final answer to take from it.
    if options := read_options(fields, question, gold):
        question = listing(options.question, options.texts, options.passage)
        gold = None if options.gold is None else ascii_uppercase[options.gold]
    elif (passage := read_passage(fields)) and passage not in question:
        question, origin = f"{passage}\n{question}", fields.row.origin
        if not fields.is_chosen("passage"):
            column = fields.used["passage"]
            said = f"the column {column!r} is put before each question"
            origin.remark_once("passage", f"{origin.name}: {said}. {fields.how_to_ignore(column)}")
    id_ = row_id(fields, number)
    return Problem(id_, question, gold, solution, tuple(context), fields.columns)


def has_reply_as_gold(fields: Fields) -> bool:
    """Whether only the last of its messages can give a row its gold."""
    is_given = fields.column("gold") or fields.column("solution") or fields.is_chosen("gold")
    return not is_given and (reply := last_reply(fields)) is not None and CALLS not in reply


def require_gold(fields: Fields, problem: Problem) -> None:
    """`code`, reasoning-gym and the user's own scorer judge by other columns than a gold."""
    is_of_gym = fields.scorer == "auto" and fields.columns.get(gym.COLUMN)
    if fields.scorer == CODE_SCORER:
        tests_in(fields.columns, fields.row.place)
    elif problem.gold is None and not (is_own(fields.scorer) or is_of_gym):
        if has_reply_as_gold(fields) and not _good_reply(fields):
            raise LeftOut("are left out, as their only answer is in a reply that is marked bad")
        raise fields.missing("gold")


def read_prompt_row(fields: Fields, number: int, needs_gold: bool = False) -> Problem:
    problem = replace(problem_in(fields, number), columns=with_tools(fields))
    # With no reply in the row, it is the solution that a label or a grade rates.
    is_rated = problem.solution and not any(map(fields.column, ("response", "samples", "messages")))
    if is_rated and _is_labelled_bad(fields):
        raise LeftOut(
            f"are left out, as their {fields.used['label']} says that the solution is bad"
        )
    if needs_gold:
        require_gold(fields, problem)
    check_problem(fields, problem)
    if (problem.gold and has_reply_as_gold(fields)) or (is_rated and not fields.column("gold")):
        check_reply(fields)
    return problem


def read_problem(fields: Fields, number: int) -> Problem:
    return read_prompt_row(fields, number, needs_gold=True)


def read_choices(fields: Fields, number: int) -> Choices:
    """A choice that is there twice counts once, since no model could tell the copies apart."""
    question = own_stem(fields) or whole_question(fields)
    options = read_options(fields, question, gold_and_solution(fields)[0], expected=True)
    if options is None:
        raise fields.missing("choices")
    if options.gold is None:
        raise fields.missing("gold")
    texts = tuple(dict.fromkeys(options.texts))
    if len(texts) < 2:
        raise fields.error("choices", "all choices are the same. Give two that differ.")
    record = Choices(
        row_id(fields, number),
        options.question,
        texts,
        texts.index(options.texts[options.gold]),
        read_knowledge(fields),
        options.passage,
        len(options.texts) - len(texts),
        fields.columns,
    )
    check_problem(fields, record.last_question())
    return record


def read_asked(fields: Fields, number: int) -> Problem | Conversation:
    """Read a row of any training layout, only to look for questions in its prompt."""
    is_whole = fields.column("messages") or ends_in_result(fields)
    return (_conversation_in if is_whole else problem_in)(fields, number)


def read_conversation(fields: Fields, number: int) -> Conversation:
    whole = replace(_conversation_in(fields, number), columns=with_tools(fields))
    check_prompt(fields, whole.messages)
    check_gold(fields, whole.last_question())
    check_reply(fields, whole.messages)
    if WEIGHT not in whole.messages[-1]:
        return whole
    mark, turns, origin = fields.used[WEIGHT], whole.messages, fields.row.origin
    learnt = [
        i for i, turn in enumerate(turns) if turn["role"] == "assistant" and WEIGHT not in turn
    ]
    if not learnt:
        raise LeftOut(f"are left out, as their {mark} gives no reply any loss")
    said = f"the last turns are left out, as their {mark} gives them no loss"
    origin.remark_once(WEIGHT, f"{fields.row.place}: {said}. So are any other such turns.")
    return replace(whole, messages=turns[: learnt[-1] + 1], gold=None)


def _conversation_in(fields: Fields, number: int) -> Conversation:
    has_reply = fields.column("response") or fields.column("messages")
    if (has_reply or fields.is_chosen("label")) and _is_labelled_bad(fields):
        raise LeftOut(f"are left out, as their {fields.used['label']} says that the reply is bad")
    if fields.column("messages"):
        turns, gold = read_turns(fields, "messages"), gold_and_solution(fields)[0]
        if turns[-1]["role"] != "assistant" and fields.column("response"):
            turns += read_reply(fields)
    elif ends_in_result(fields):
        turns = read_turns(fields, "question") + read_reply(fields)
        gold = gold_and_solution(fields)[0]
    elif fields.column("text") and not any(map(fields.column, ("question", "instruction"))):
        cause = (
            "is plain text, with no reply to learn. Give `messages`, or `prompt` and `response`."
        )
        raise fields.error("text", cause)
    else:
        problem = problem_in(fields, number)
        turns, gold = problem.turns, problem.gold
        if fields.column("step_labels") and fields.column("samples"):
            turns.append(assistant_turn(fields, _sound_steps(fields)))
        elif fields.column("response") or not (problem.solution or gold):
            turns += read_reply(fields)
        else:
            turns.append(assistant_turn(fields, worked_answer(problem)))
    turns = complete_turns(fields, "messages", turns, "assistant")
    return Conversation(row_id(fields, number), tuple(turns), gold, fields.columns)


def _good_reply(fields: Fields) -> str | None:
    reply = last_reply(fields)
    if not reply or WEIGHT in reply or CALLS in reply or _is_labelled_bad(fields):
        return None
    return str(reply["content"])


def _is_labelled_bad(fields: Fields) -> bool:
    """As in unpaired preferences. A 0 may also be a class, so it takes a chosen column."""
    text = str(fields.peek("label")).strip().lower()
    is_sure = fields.is_chosen("label") or fields.column("label") == "kto_tag" or text == "false"
    return bool(is_sure and BAD_GRADE.fullmatch(text) and fields.text("label"))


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
    if gold and fields.column("gold") == SWIFT_GOLD:  # It is the whole reference reply.
        gold, origin = last_box(gold) or gold, fields.row.origin
        reply = last_reply(fields)
        if not reply or reply["content"] != fields.peek("response"):  # As ms-swift's would.
            said = f"the column {SWIFT_GOLD!r} is read as the gold"
            origin.remark_once("gold", f"{origin.name}: {said}. {fields.how_to_ignore(SWIFT_GOLD)}")
    if solution and not fields.column("gold"):
        gold = gold or _answer_in(solution)
        solution = None if solution == gold else solution
    if gold:
        check_table_gold(gold, fields)
    return gold and with_decimal_point(gold, fields), solution


def _answer_in(solution: str) -> str | None:
    """Its last box, or itself if it is a bare answer and no calculation."""
    is_short = len(solution.split(maxsplit=_MOST_ANSWER_WORDS)) <= _MOST_ANSWER_WORDS
    is_bare = is_short and not re.search(r"\n|[\d)] *=|\w\s.*[.!]\Z", solution[:200])
    return last_box(solution) or (solution if is_bare else None)
