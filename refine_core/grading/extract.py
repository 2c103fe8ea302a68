"""Finding the answer that a response gives. The gold's value plays no part in it."""

import re

from refine_core.data.boxes import last_box
from refine_core.grading import trace

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+"
_NUMBER = re.compile(
    r"-?\\[dt]?frac\{-?\d+\}\{\d+\}"
    r"|(?<![\d:])\d{1,2}:\d\d(?![\d:])(?: ?[ap]\.?m\b)?"
    rf"|(?:(?<![\w)])[-−]\$?|(?<![\d.]))(?:{_DIGITS})(?:/\d+| \d+/\d+)?"
    r"(?:\\?%| (?:thousand|million|billion|trillion)\b)?",
    re.IGNORECASE,
)
_MARK = re.compile(
    r"<answer>"
    r"|(?i:\banswer[*_ ]{0,3}(?::|is\b[*_ ]{0,3}:?))"
    r"|^[ \t*]{0,8}A:"
    # Four hashes followed by a heading's words are Markdown, not an answer.
    r"|(?<!#)####(?!#)(?![ \t*]{0,4}(?:\d+[.)] +\W{0,2}[A-Za-z]|[A-Za-z]+(?: +\w|:)))",
    re.MULTILINE,
)
_MATH = re.compile(
    r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]|\$(?!\d[\d,.]* [a-z]{2})(.+?)\$", re.S
)
_COMMAND = re.compile(r"\\text\w*\{[^{}]*\}|\\[A-Za-z]+|\b(?:sqrt|sin|cos|tan|log|ln|pi|or|and)\b")
_BOLD = re.compile(r"\*\*(.+?)\*\*")
# No answer is longer than this, and the bound keeps every pattern quick on degenerate output.
_LONGEST = 2000


def extract_answer(text: str, *, choices: bool = False, words: bool = False) -> str | None:
    """Return the answer, or None if the response gives none.

    In a six-block trace only `final_answer` counts. Elsewhere the last box wins, then a marked
    answer, then the last number. A number that merely occurs in a think block is no answer.
    With `choices`, a letter is looked for where a number would be. With `words`, a short
    `final_answer` such as `Paris` counts without a box.
    """
    if trace.is_trace(text):
        visible, whole = _final_answer(text), ""
    else:
        visible, whole = trace.after_reasoning(text), text
    visible = trace.CONFIDENCE.sub("", visible)
    answer = (
        last_box(visible)
        or _marked(visible, choices)
        or last_box(whole)
        or (_last_letter(visible) if choices else None)
        or _last_number(visible)
        or _marked(whole, choices)
    )
    return answer or (_bare_words(visible) if words and trace.is_trace(text) else None)


def _final_answer(text: str) -> str:
    if (body := trace.find_blocks(text).get("final_answer")) is not None:
        return body
    _, opened, rest = text.rpartition("<final_answer>")
    body, ended, _ = rest.partition("<self_assessment>")
    # A block that the length limit cut off counts only if its box is whole.
    return body if opened and (ended or last_box(body)) else ""


def _bare_words(block: str) -> str | None:
    words = block.split()
    return " ".join(words) if 0 < len(words) <= 4 and "boxed" not in block else None


def _marked(text: str, choices: bool) -> str | None:
    for mark in reversed(list(_MARK.finditer(text))[-50:]):
        span = text[mark.end() : mark.end() + _LONGEST]
        if mark[0] == "<answer>":
            span = span.partition("</answer>")[0]
        else:
            span = span.lstrip("*_ \t\n:")
            display = _MATH.match(span) if span.startswith(("$$", "\\[")) else None
            span = display[0] if display else span.partition("\n")[0]
            span = re.split(r"(?<=[\w)$*%])\. +(?=[A-Z])", span)[0] if not choices else span
        # "The answer is" also starts remarks, such as "the answer is correct".
        in_passing = "is" in mark[0].lower() and not _is_name(span)
        if answer := _within(span.strip(), choices, words_count=not in_passing):
            return answer
    return None


def _is_name(span: str) -> bool:
    return re.fullmatch(r"[A-Z]\w*(?: \w+){0,2}|yes|no|true|false", span.strip("*. ")) is not None


def _within(span: str, choices: bool, words_count: bool) -> str | None:
    """Read a marked span, which may be the bare answer or a sentence around it."""
    bare = span.strip("*_` ").rstrip(".").strip("*_` ")
    if choices and re.match(r"\(?[A-Z](?:[).:*]|$| *(?:,|/|or|and) *\(?[A-Z]\b)", bare):
        return bare
    if choices and (letter := _last_letter(span)):
        return letter
    if not re.search(r"[^\W\d_]{3}|\d [^\W\d_]{2}\b", _COMMAND.sub("", bare)):
        return bare if re.search(r"\w", bare) else None
    if len(bold := _BOLD.findall(span)) == 1 and _NUMBER.search(bold[0]):
        return _within(bold[0], choices, words_count)
    formulas = [next(part for part in parts if part) for parts in _MATH.findall(span)]
    if len(formulas) == 1 and re.search(r"[\\^(]", formulas[0]):
        return str(formulas[0].strip())
    result = bare.rpartition("=")[2].strip()
    numbers = _NUMBER.findall(result)
    if len(numbers) > 1 and re.search(r"\bor\b", result):
        return result
    if numbers:
        return str(numbers[0] if _NUMBER.match(result.lstrip("$\\")) else numbers[-1])
    return bare if words_count else None


def _last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(re.sub(r"(?<=[A-Za-z])\^\{?\d\}?", "", text))
    return str(numbers[-1]) if numbers else None


def _last_letter(text: str) -> str | None:
    """Return the one option that the last line names."""
    line = text.strip().rpartition("\n")[2][-_LONGEST:]
    named = re.findall(
        r"\(([A-Z])\)|\*\*([A-Z])\b|\b(?:[Oo]ption|[Cc]hoice) ([A-Z])\b|^([A-Z])(?:[.)]|$)", line
    )
    letters = {"".join(groups) for groups in named}
    return letters.pop() if len(letters) == 1 else None
