"""Dates, scores and ranges, whose dashes and slashes are no arithmetic."""

import re

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th)?\b"
IN_WORDS = rf"(?:{_MONTH}\.? {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}}\b)?|{_MONTH} \d{{4}}\b"
_IN_WORDS = re.compile(IN_WORDS)
_RANGE = re.compile(r"(\d+(?:\.\d+)?)%? ?(?:--?|[–—]| to ) ?(\d+(?:\.\d+)?)%?")
_GROUPS = re.compile(r"\d+(?:(?:-\d+){2,}|(?:/\d+){2,}|(?:\.\d+){2,}|(?::\d\d){2})")


def groups(text: str) -> tuple[str, ...] | None:
    """The numbers of such a text, in order. A date in words has them in the order of ISO 8601."""
    if _IN_WORDS.fullmatch(text):
        month = next(n for n, name in enumerate(_MONTHS.split(), 1) if name in text.lower())
        years, days = re.findall(r"\d{4}", text), re.findall(r"\b\d{1,2}(?!\d)", text)
        numbers = [*years, str(month), *days]
    elif both := _RANGE.fullmatch(text):
        numbers = [*both.groups()]
    elif _GROUPS.fullmatch(text):
        numbers = re.findall(r"\d+", text)
    else:
        return None
    return tuple(number.lstrip("0") for number in numbers)
