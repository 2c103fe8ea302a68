"""A stated confidence, as people and models write it."""

import re
from typing import NamedTuple

REQUEST = (
    "After your answer, say how likely it is to be right on a last line of the form "
    "`Confidence: X/10`, where X is a whole number from 0 to 10."
)
_KEYWORDS = re.compile("confiden|certain|sure|probability|置信|信心|把握")
_NUMBER = r"(?:\d{1,9}(?:[.,]\d{1,9})?|\.\d{1,9})"
_VALUE = (
    rf"(?P<number>[-+]?{_NUMBER})(?P<range> ?(?:[-–]|to) ?{_NUMBER})?"
    rf"(?:(?P<percent> ?(?:\\?[%％]|percent\b))|\** ?(?:/|out of) ?(?P<scale>{_NUMBER}))?"
)
_LABEL = (
    r"(?=[cmpw置信把])(?:\b(?:confidence|certainty|probability (?:[a-z']+ ){0,4}correct)"
    r"(?:[ _](?:level|score|rating))?[*_\"'} ]{0,4}"
    r"(?:\((?P<hint>[^()\n]{1,20})\)[*_ ]{0,3})?(?:[:：=>]| [-–—] )"
    r"|(?:\bmy |(?<![a-z] ))\bconfidence(?: level| score)?(?: in [a-z ]{1,30}?)? (?:is|at|as)\b"
    r"|(?:\bwith (?:an? )?|(?<![a-z] ))\bconfidence(?: level| score)?(?: of)?(?= [\d.])"
    r"|(?:置信度|信心|把握)[ ]?[为是:：])"
)
_DEGREE = r"(?:very|fairly|quite|high|medium|moderate|low|about|around|approximately|roughly)"
_LABELLED = re.compile(
    rf"(?P<label>{_LABEL})[\s*_\"'~≈(\[$}}]{{0,8}}(?:{_DEGREE}[ *,(–—-]{{1,4}}){{0,3}}"
    rf"(?P<box>\\boxed\{{)?{_VALUE}(?(box)\}})(?:</confidence>)?",
    re.IGNORECASE,
)
# A confidence interval is statistics, and so is what "we" are confident of.
_BEFORE_ITS_WORD = re.compile(
    rf"(?=[-+.\d])(?<![\d.,/])(?<!we are )(?<!we can be ){_VALUE}\**"
    r" (?:sure|certain(?:ty)?|confident|confidence(?! (?:interval|level|bound|limit)))\b",
    re.IGNORECASE,
)
_IN_WORDS = re.compile(rf"{_LABEL}[*_ ]{{0,4}}(?:{_DEGREE}\b ?){{1,3}}", re.IGNORECASE)
_BARE_LABEL = re.compile(_LABEL, re.IGNORECASE)
_LEAD_IN = re.compile(r"(?i)(?:\b(?:I am|I['’]m|and I am|with)(?: \w+ly| about)? |[(<\[*]+)$")
_HINTED_SCALE = re.compile(r"(\d+|%)\D*$")


class Place(NamedTuple):
    whole: range
    """The statement's characters."""
    value: int
    """The first of them after its label."""
    is_readable: bool


def stated_confidence(text: str) -> float | None:
    """The last statement's value from 0 to 1. None if it is out of range or has no clear scale."""
    if not (statements := _statements(text)):
        return None
    last = statements[-1]
    hinted = _HINTED_SCALE.search(last.groupdict().get("hint") or "")
    return _share(last, hinted and float(hinted[1].replace("%", "100")))


def confidence_place(text: str) -> Place | None:
    """The statement that counts, or else a label on the last line that has no readable value."""
    if stated_confidence(text) is not None:
        last = _statements(text)[-1]
        label = last.groupdict().get("label", "")
        return Place(range(*last.span()), last.start() + len(label), True)
    labels = [*_BARE_LABEL.finditer(text, text.rstrip().rfind("\n") + 1)]
    return Place(range(*labels[-1].span()), labels[-1].end(), False) if labels else None


def mentions_confidence(text: str) -> bool:
    return _first_place(text) is not None


def without_confidence(text: str) -> str:
    """Also without its brackets, and the words that lead to it."""
    if (first := _first_place(text)) is None:
        return text
    kept, start = [], 0
    for statement in sorted(
        [*_statements(text), *_IN_WORDS.finditer(text, first)], key=re.Match.start
    ):
        before = text[start : statement.start()]
        kept.append(before[:-40] + _LEAD_IN.sub("", before[-40:]))
        closing = re.match(r"[)\]*]*(?:\.(?!\d))?", text[statement.end() : statement.end() + 8])
        start = max(start, statement.end() + (closing.end() if closing else 0))
    return "".join(kept) + text[start:]


def _first_place(text: str) -> int | None:
    """Where the slower patterns may start, or None if they need not run."""
    found = _KEYWORDS.search(text.lower())
    return max(0, found.start() - 30) if found else None


def _statements(text: str) -> list[re.Match[str]]:
    if (start := _first_place(text)) is None:
        return []
    found = [m for m in _BEFORE_ITS_WORD.finditer(text, start) if m["percent"] or m["scale"]]
    return sorted([*_LABELLED.finditer(text, start), *found], key=re.Match.start)


def _share(value: re.Match[str], scale: float | None) -> float | None:
    """A bare 7 may be out of 10 or of 100, but a bare 85 is a percentage."""
    number = float(value["number"].replace(",", "."))
    if value["percent"] or value["scale"]:
        scale = float((value["scale"] or "100").replace(",", "."))
    elif not scale:
        scale = 1 if number <= 1 else 100 if number > 10 else None
    is_clear = scale and 0 <= number <= scale and not value["range"]
    return round(number / scale, 12) if scale and is_clear else None
