"""reasoning-gym's items and scorers, for a process of their own.

A row names its item by task, options and number, and the item is made again to judge an answer.
So nothing that a file says reaches the `eval` that some scorers call on their own items.
"""

import ast
import io
import json
import random
import re
import signal
import sys
import warnings
import zlib
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import fields
from functools import lru_cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError
from reasoning_gym.factory import DATASETS

from refine_core.data.gym.source import COLUMN, ITEM_SECONDS
from refine_core.errors import InputError, excerpt, suggest

REFUSED = {
    "codeio": "it runs other people's programs to make its problems",
    "composite": "its parts cannot be checked. List each task as a source, with a `weight`",
    "coin_flip": "its scorer takes 0 for any probability",
    "game_of_life_halting": "its scorer takes any answer",
    "propositional_logic": "its scorer takes a copy of a premise",
    "puzzle24": "its scorer takes any four numbers that make 24",
}
# The first four give the answer to SymPy, which runs it as Python. These patterns admit no string,
# no attribute and no name but a letter's or a function's.
_NUMBERS = r"[\d +\-*/()]|(?<=\d)\.(?=\d)"
_NAMES = r"(?<![A-Za-z])(?:[A-Za-z]|a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|Abs|pi)\b"
_ANSWER_FORMS = {
    "countdown": rf"(?:{_NUMBERS})+",
    **dict.fromkeys(
        ("simple_integration", "intermediate_integration", "polynomial_multiplication"),
        rf"(?:{_NUMBERS}|{_NAMES})+",
    ),
    "gsm_symbolic": r"\d+(?:\.\d+)?",  # It reads only the first digits, without their sign.
}
_EVALUATING = ("binary_matrix", "n_queens", "number_sorting", "spiral_matrix", "string_insertion")
_MADE_AHEAD = ("acre", "gsm_symbolic", "list_functions", "word_ladder")
"""Their size cannot be large, so each item is the first of a data set with its own seed."""
_EXAMPLE_KEYS = ("example_correct_answer", "possible_answer")
_OPTION_TEXT = re.compile(r"\w[\w:-]*|[-+*/]{0,2}")
_ITEMS = 2**31
_EVAL_EVERY = 4
_MOST_REPEATS, _MOST_FAILURES = 1000, 50

for _name in _EVALUATING:  # It only gives part of the credit to an answer that is a Python list.
    vars(sys.modules[DATASETS[_name][0].__module__])["eval"] = ast.literal_eval


def make_rows(
    task: str, options: dict[str, Any], split: str, count: int, seed: int
) -> list[dict[str, Any]]:
    """At most `count`. A question belongs to one split, whatever the seed and the options."""
    _dataset(task, settings := json.dumps(options, sort_keys=True), 0)
    rng, seen, rows = random.Random(f"{split}:{seed}"), set[str](), list[dict[str, Any]]()
    repeats = failures = 0
    while len(rows) < count and repeats < _MOST_REPEATS:
        name = {"task": task, "options": options, "item": (number := rng.randrange(_ITEMS))}
        try:
            dataset, entry = item(task, settings, number)
            if (own := own_answer(entry)) and not is_right(task, dataset, entry, own):
                raise ValueError("its scorer refuses its own answer")
        except Exception as error:  # Some tasks fail on a few of their seeds.
            if (failures := failures + 1) == _MOST_FAILURES:
                cause = f"{type(error).__name__}: {error}"
                raise InputError(f"it makes no problem ({cause}). Change its options.") from None
            continue
        question = entry["question"].strip()
        repeats, failures = (repeats + 1) * (question in seen), 0
        is_eval = zlib.crc32(question.encode()) % _EVAL_EVERY == 0
        if question not in seen and is_eval == (split == "eval"):
            gold = None if entry["answer"] is None else str(entry["answer"])
            asked = {"id": f"{split}-{len(rows) + 1}", "question": question, "gold": gold}
            rows.append(asked | {"task": task, COLUMN: json.dumps(name, sort_keys=True)})
        seen.add(question)
    if not rows:
        raise InputError(f"it has no problem for the {split} split. Widen its options.")
    return rows


def item(task: str, options: str, number: int) -> tuple[Any, dict[str, Any]]:
    """The data set and its entry. The kernel ends a process that takes too long over them."""
    left, _ = signal.setitimer(signal.ITIMER_PROF, ITEM_SECONDS)
    try:
        seed, index = (number, 0) if task in _MADE_AHEAD else (0, number)
        dataset = _dataset(task, options, seed)
        # Some tasks draw from the global generators.
        random.seed(number)
        np.random.seed(number)
        with redirect_stdout(io.StringIO()):  # Some print their progress.
            return dataset, dataset[index]
    finally:
        signal.setitimer(signal.ITIMER_PROF, left)


def own_answer(entry: dict[str, Any]) -> str | None:
    """A task that has many right answers may only give an example."""
    given = (entry["answer"], *map(entry["metadata"].get, _EXAMPLE_KEYS))
    answer = next((each for each in given if each is not None), None)
    return json.dumps(answer) if isinstance(answer, dict) else answer and str(answer)


def is_right(task: str, dataset: Any, entry: dict[str, Any], answer: str) -> bool:
    if isinstance(own := entry["answer"], str) and own.strip() == answer.strip():
        answer = own  # A grid may begin or end with spaces, which no reply is held to.
    if task in _ANSWER_FORMS and not re.fullmatch(_ANSWER_FORMS[task], answer, re.ASCII):
        return False
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            return bool(dataset.score_answer(answer, deepcopy(entry)) == 1)
    except MemoryError:
        raise
    except Exception:  # Some scorers raise on an answer that they cannot parse.
        return False


@lru_cache(maxsize=16)
def _dataset(task: str, options: str, seed: int) -> Any:
    if task in REFUSED:
        raise InputError(f"this task is not offered, as {REFUSED[task]}.")
    if task not in DATASETS:
        offered = sorted(DATASETS.keys() - REFUSED.keys())
        raise InputError(f"there is no task {excerpt(task)}. {suggest(task, offered)}")
    kind, config = DATASETS[task]
    values = {name: _option(config, name, value) for name, value in json.loads(options).items()}
    random.seed(seed)
    np.random.seed(seed)
    try:
        own = config(**values, seed=seed, size=1 if task in _MADE_AHEAD else _ITEMS)
        getattr(own, "validate", list)()
        return kind(config=own)
    except Exception as error:  # Tasks check their options with `assert`, and some not at all.
        raise InputError(f"its options are refused: {error}. Change them.") from None


def _option(config: Any, name: str, value: Any) -> Any:
    if name in ("seed", "size"):
        raise InputError(f"{name} is no option here. Set the job's seed, max_train or max_eval.")
    if name not in (known := [x.name for x in fields(config) if x.name not in ("seed", "size")]):
        hint = suggest(name, known) if known else "It has none."
        raise InputError(f"there is no option {excerpt(name)}. {hint}")
    if not _is_plain(value):  # Some tasks write an option into a formula that they run.
        raise InputError(
            f"the option {name} is {excerpt(value)}. Give numbers, single words or operators."
        )
    try:
        return TypeAdapter(get_type_hints(config)[name]).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InputError(f"the option {name} is {excerpt(value)}. {cause}.") from None


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, [*value, *value.values()] if isinstance(value, dict) else value))
    return not isinstance(value, str) or bool(_OPTION_TEXT.fullmatch(value))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        json.dump(make_rows(*json.load(sys.stdin)), replies)
    except InputError as error:
        json.dump(str(error), replies)
    replies.flush()


if __name__ == "__main__":
    main()
