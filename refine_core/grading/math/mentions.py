"""The values that a sentence mentions: numbers with their units, and whole formulas."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from refine_core.grading.math import dates, units
from refine_core.grading.math.golds import FUNCTIONS, has_words

_DIGITS = (
    r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)(?:[.:]\d+|,\d\d?\b(?!,))*"
    r"(?:[eE][-+]?\d+)?|\.\d+"
)
_LEXEME = re.compile(
    r"(?=\S)(?:(?P<formula>\$\$.+?\$\$|\\\(.+?\\\)|\\\[.+?\\\]|(?<!\\)\$(?:\\\$|[^$])+?(?<![\s\\])\$(?!\d))"
    rf"|(?P<date>{dates.IN_WORDS})"
    r"|(?P<reference>(?i:\b(?:step|part|figure|equation|example|case|method|rule|line|question"
    r"|problem|section|chapter|source)s? \(?#?\d+\)?)|\[\d+\]|#\d+)"
    r"|(?P<text>\\(?:text\w*|mathrm|mbox)\{[^{}]*\})|(?P<tag></?[a-z]{2,}(?: [^<>]{0,80})?>)"
    rf"|(?P<number>\d*\.\d*\\overline\{{\d+\}}|(?:\d+ (?=\d+/\d))?(?:{_DIGITS}))"
    rf"|(?P<name>\\[A-Za-z]+|(?<![A-Za-z])(?:{FUNCTIONS})(?![A-Za-z]))"
    r"|(?P<word>[^\W\d_π]{2,}(?:['’][a-z]+|-?\d\w*)?|[A-Za-z]['’][a-z]+|[\u4e00-\u9fff])"
    r"|(?P<operator>[-+*/^=<>×÷·≈≠≤≥±–∪→]|!=)"
    r"|(?P<symbol>\\?[A-Za-z()\[\]{}_|%π√∞$€£¥₹₩]|\\\\|&)"
    r"|(?P<stop>\S))"
)
_RELATIONS = re.compile(r"\\(?:times|cdot|div|approx|neq?|[lg]eq?|pm|cup|in)")
_WORD = re.compile(r"[ -]?(°? ?[A-Za-z]+(?:/[A-Za-z]+)?(?:\^\{?[23]\}?)?|°|/[a-z]+)")
_MODIFIER = re.compile(
    rf"(?:{units.SCALE_WORDS})s?|percent|squared|cubed|factorial|halves|thirds?"
    r"|(?!months)[a-z]{3,}ths"
)
_SUFFIXES = ("st", "nd", "rd", "th", "am", "pm")
_MERIDIEM = re.compile(r" ?[AaPp]\.?[Mm]\b\.?")
_ENDS_LABEL = re.compile(
    r"or|and|to|of|in|on|at|for|from|by|with|is|are|was|were|has|have|the|an?|as|so|but|per|than"
    r"|that|which|because|since|each|equals|plus|minus|times|gives|makes|means|remains?|not"
)
_DESCENDING = (
    "year month week day hour minute second; year day; yard foot inch; kilometer meter centimeter "
    "millimeter; kilogram gram; pound ounce; liter milliliter; dollar cent"
)


class Mention(NamedTuple):
    value: str
    unit: str
    start: int
    end: int


def mentions(sentence: str) -> list[Mention]:
    found: list[Mention] = []
    for start, end in _runs(sentence):
        if found and start < found[-1].end:
            continue
        value, unit, end = _with_unit(sentence, sentence[start:end], end)
        if found and _continues(found[-1], sentence[found[-1].end : start], unit):
            first = found.pop()
            value, unit, start = sentence[first.start : end], "", first.start
        found.append(Mention(value, unit, start, end))
    return found


def _runs(sentence: str) -> Iterator[tuple[int, int]]:
    """Each stretch of lexemes that make one formula."""
    run: list[re.Match[str]] = []
    depth = 0
    for lexeme in _lexemes(sentence):
        is_part = _is_mathematical(lexeme, sentence) or (depth > 0 and lexeme[0] == ",")
        if run and not (is_part and (depth > 0 or _joins(run[-1], lexeme))):
            yield _balanced(sentence, run[0].start(), run[-1].end())
            run, depth = [], 0
        if is_part and (run or lexeme[0] != ","):
            run.append(lexeme)
            depth += (lexeme[0][-1] in "([{") - (lexeme[0] in (")", "]", "}", "\\}"))
    if run:
        yield _balanced(sentence, run[0].start(), run[-1].end())


def _lexemes(sentence: str) -> Iterator[re.Match[str]]:
    """Two dollar signs with words between them are prices."""
    place = 0
    while lexeme := _LEXEME.search(sentence, place):
        is_prose = lexeme.lastgroup == "formula" and has_words(
            re.sub(r"\\(?:text|mathrm|mbox)\w*\{[^{}]*\}", "", lexeme[0])
        )
        if is_prose:
            lexeme = _LEXEME.match(sentence, lexeme.start(), lexeme.start() + 1) or lexeme
        place = lexeme.end()
        yield lexeme


def _is_mathematical(lexeme: re.Match[str], sentence: str) -> bool:
    if lexeme.lastgroup != "word":
        return lexeme.lastgroup not in ("stop", "reference", "tag")
    if len(word := lexeme[0]) > 3 or word in ("ab", "xy", "xyz", "abc"):
        return len(word) <= 3
    start, end = lexeme.span()
    is_factor = sentence[start - 1 : start].isdecimal() or sentence[end : end + 1] == "^"
    return is_factor and word.islower() and not (word in _SUFFIXES or units.measure(word))


def _joins(last: re.Match[str], lexeme: re.Match[str]) -> bool:
    if last.end() == lexeme.start() or last[0] in units.CURRENCIES:
        return True
    if any(x.lastgroup == "operator" or _RELATIONS.fullmatch(x[0]) for x in (last, lexeme)):
        return True
    is_product = lexeme[0] == "x" and re.match(r" \$?\d", lexeme.string[lexeme.end() :][:3])
    is_product = is_product or (last[0] == "x" and re.match(r"[$\d]", lexeme[0]))
    return (
        bool(is_product)
        or bool({"name", "text"} & {last.lastgroup, lexeme.lastgroup})
        or lexeme[0] in "π√%"
    )


def _balanced(sentence: str, start: int, end: int) -> tuple[int, int]:
    """Without brackets that belong to the words around it, or a dash that only follows it."""
    text = sentence[start:end]
    surplus = sum(map(text.count, "([")) - sum(map(text.count, ")]"))
    if surplus > 0 and text[0] in "([":
        start += 1
    ending = ")] ," if surplus < 0 else "([ ,"
    return start, start + len(sentence[start:end].rstrip(ending + "-–/"))


def _with_unit(sentence: str, value: str, end: int) -> tuple[str, str, int]:
    """Words that change the value join it."""
    if time := _MERIDIEM.match(sentence, end):
        return value + time[0], "", time.end()
    words: list[re.Match[str]] = []
    while len(words) < 5 and (word := _WORD.match(sentence, words[-1].end() if words else end)):
        if _MODIFIER.fullmatch(word[1]) and not words:
            value, end = f"{value} {word[1]}", word.end()
        else:
            words.append(word)
    names = [word[1].strip() for word in words]
    count = _measure_length(names, sentence[words[0].end() :][:2] if words else "")
    if not count:
        plain = next((n for n, name in enumerate(names) if _ENDS_LABEL.fullmatch(name)), len(names))
        nouns = (n for n, name in enumerate(names[:plain], 1) if units.is_plural(name.lower()))
        count = next(nouns, 0)
    return value, " ".join(names[:count]), words[count - 1].end() if count else end


def _measure_length(names: list[str], after_first: str) -> int:
    """How many of the words make a known unit."""
    if not names or (names[0] == "in" and re.match(r" \S", after_first)):
        return 0
    count = 1 + (names[0].lower() in ("square", "sq", "cubic"))
    if not units.measure(" ".join(names[:count])):
        return 0
    rest = [*names[count:], "", ""]
    if rest[0] in ("per", "an", "a") and units.measure(rest[1]):
        return count + 2
    return count + bool(re.fullmatch("[CF]|[Cc]elsius|[Ff]ahrenheit", rest[0]))


def _continues(last: Mention, gap: str, unit: str) -> bool:
    """As the minutes do in `3 hours and 20 minutes`."""
    first, second = units.measure(last.unit), units.measure(unit)
    return bool(first and second and f"{first.name} {second.name}" in _DESCENDING) and gap in (
        " ",
        " and ",
    )
