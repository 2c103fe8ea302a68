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
_REMARK = "not|(?:in)?correct|right|wrong|(?:un)?reasonable|consistent|valid|plausible|verified"
_MARK = re.compile(
    r"<answer>"
    rf"|(?i:\banswer[*_ ]{{0,3}}(?::|is\b(?! (?:{_REMARK})\b)[*_ ]{{0,3}}:?))"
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
_CONFIDENCE = re.compile(
    r"confidence[^\n\d]{0,20}\d{1,3}(?:[.,]\d{1,9})? ?(?:(?:/|out of) ?100?|%)", re.IGNORECASE
)
_REASON = re.compile(r",? (?:because|since|which)\b|, as\b|(?<=\d) \([-+*/×÷=$\d., ]*\)\.?$")
_OPTION_LINE = re.compile(r"^[ *]{0,4}\(?([A-Z])(?:[.)]|$)", re.MULTILINE)
# No answer is longer than this, and the bound keeps every pattern quick on degenerate output.
_LONGEST = 2000


def extract_answer(text: str, *, choices: bool = False, words: bool = False) -> str | None:
    """Return the answer, or None if the response gives none.

    In a six-block trace only `final_answer` counts. Elsewhere the last box wins, then a marked
    answer, then the last number. With `choices`, a letter is looked for where a number would be.
    With `words`, a short reply such as `Paris` counts without a box.
    """
    if trace.is_trace(text):
        reply, reasoning = _final_answer(text), ""
    else:
        reply = trace.after_reasoning(text)
        reasoning = "" if reply == text else text
    reply = _CONFIDENCE.sub("", trace.CONFIDENCE.sub("", reply))
    if boxed := last_box(reply):
        return boxed
    reply = _with_plain_digits(reply)
    if marked := _marked(reply, choices, words):
        return marked
    unmarked = (_last_letter(reply) if choices else None) or _last_value(reply)
    # A box in the reasoning stands unless the reply moves on to something else.
    boxed = last_box(reasoning)
    if boxed and (not unmarked or _with_plain_digits(boxed) in _NUMBER.findall(reply)):
        return boxed
    if answer := unmarked or (_bare_words(reply) if words else None):
        return answer
    # In reasoning that was cut off, "the answer is" is only a thought.
    thoughts = reasoning if "</think>" in text else reasoning.replace("nswer is", "")
    return _marked(_with_plain_digits(thoughts), choices, words)


def _with_plain_digits(text: str) -> str:
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d)", ",", text).replace("\\$", "")
    return re.sub(r"(?<![^\s(])–(?=\d)", "-", text)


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


def _marked(text: str, choices: bool, words: bool) -> str | None:
    for mark in reversed(list(_MARK.finditer(text))[-50:]):
        rest = text[mark.end() : mark.end() + _LONGEST]
        if mark[0] == "<answer>":
            span, rest = rest.partition("</answer>")[0], ""
        else:
            rest = rest.lstrip("*_ \t\n:")
            display = _MATH.match(rest) if rest.startswith(("$$", "\\[")) else None
            line = display[0] if display else rest.partition("\n")[0]
            span = re.split(r"(?<=[\w)$*%])\. +(?=[A-Z])", line)[0]
            rest = rest.removeprefix(line).strip()
        if choices and mark[0].endswith("A:") and not re.match(r"\(?[A-Z]\b", span):
            continue  # It discusses option A.
        # A mark may also start a heading or a remark, and then its words are no answer.
        if mark[0] == "####":
            words_count = not rest
        elif "is" in mark[0].lower():
            words_count = _is_name(span) or (words and len(span.split()) <= 3)
        else:
            words_count = words or choices or not re.search(r"\d", rest)
        if answer := _within(_REASON.split(span.strip())[0], choices, words_count):
            return answer
    return None


def _is_name(span: str) -> bool:
    return re.fullmatch(r"[A-Z]\w*(?: \w+){0,2}|yes|no|true|false", span.strip("*. ")) is not None


def _within(span: str, choices: bool, words_count: bool) -> str | None:
    """Read a marked span, which may be the bare answer or a sentence around it."""
    bare = span.strip("*_` ").rstrip(".").strip("*_` ")
    if choices and re.match(r"[(\[]?[A-Z](?:[)\].:*,/]|$| (?:[-–—(/]|or |and ))", bare):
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


def _last_value(text: str) -> str | None:
    """The last number, or the whole formula that it is a part of."""
    text = text.strip()
    line = next((line for line in reversed(text.splitlines()) if re.search(r"\d", line)), "")
    is_alone = line == text and not re.search(r"[^\W\d_]{2}|=", _COMMAND.sub("", line))
    if len(line) <= _LONGEST:
        if is_alone and re.search(r"[\\^(\[a-z]", line):
            return line
        if formulas := list(_MATH.finditer(line)):
            formula = formulas[-1]
            result = next(filter(None, formula.groups())).rpartition("=")[2].strip()
            is_last = not re.search(r"\d", line[formula.end() :])
            if is_last and re.search(r"\\(?:sqrt|pi|[dt]?frac)|[\d)]\^", result):
                return str(result)
    numbers = _NUMBER.findall(re.sub(r"(?<=[A-Za-z])\^\{?\d\}?", "", text))
    return str(numbers[-1]) if numbers else None


def _last_letter(text: str) -> str | None:
    """Return the one option that the last line names, or else that the reply opens with."""
    named = re.findall(
        r"(?<!not )\(([A-Z])\)|\*\*([A-Z])\b|\b(?:[Oo]ption|[Cc]hoice) (?:is )?([A-Z])\b"
        r"|^([A-Z])(?:[.)]|$)",
        text.strip().rpartition("\n")[2][-_LONGEST:],
    )
    letters = {"".join(groups) for groups in named}
    if not letters and _OPTION_LINE.match(text.strip()):
        letters = set(_OPTION_LINE.findall(text))
    return letters.pop() if len(letters) == 1 else None
