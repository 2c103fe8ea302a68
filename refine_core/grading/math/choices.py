"""Multiple choice: the options of a question, and which one an answer names."""

import re
from string import ascii_uppercase

from refine_core.grading.math import literal

_NAMED = re.compile(
    r"(?:(?i:option|choice) )?[(\[]? ?([A-Za-z]) ?(?:[)\].:]\**|(?=[,(–—]|- )|$) ?(.*)", re.DOTALL
)
_SEVERAL = re.compile(r"\([A-Z]\)|^(?:,|or|and) ?[A-Z]\b")


def find_options(question: str) -> dict[str, str]:
    """Return the options that the question lists as `(A) ...`, `A) ...` or lines of `A. ...`."""
    for pattern in (r"\({}\)", r"(?<![^\s]){}\)", r"(?m)^[ \t]*{}[.:]"):
        marks, position = [], 0
        for letter in ascii_uppercase:
            if not (mark := re.compile(pattern.format(letter)).search(question, position)):
                break
            marks.append(mark)
            position = mark.end()
        if len(marks) >= 2:
            ends = [mark.start() for mark in marks[1:]] + [len(question)]
            return {
                letter: question[mark.end() : end].strip().partition("\n")[0].strip(" ,;")
                for letter, mark, end in zip(ascii_uppercase, marks, ends, strict=False)
            }
    return {}


def gold_letter(gold: str, options: dict[str, str]) -> str | None:
    """Return the right option's letter, or None if this is not multiple choice."""
    if options:
        return named_letter(gold, options)
    letter = re.fullmatch(r"\(? ?([A-J]) ?\)?", literal.plain(gold))
    return letter[1] if letter else None


def named_letter(answer: str, options: dict[str, str]) -> str | None:
    """Return the one option that the answer names, by its letter or by its text."""
    named = _NAMED.fullmatch(literal.plain(answer))
    letter = named[1].upper() if named and not _SEVERAL.search(named[2]) else None
    if options and letter not in options:
        letter = None
    if named and letter and not named[2]:
        return letter
    # An option's own text, such as `a - b`, may look like a letter and a remark.
    matching = [
        name
        for name, text in options.items()
        if literal.compare(text, answer) or literal.plain(text).lower() == answer.lower()
    ]
    return matching[0] if len(matching) == 1 else letter
