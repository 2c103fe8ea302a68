"""Words that make a value a bound, or a part of a calculation, and so no answer."""

import re

_ABOVE = (
    "at least|(?:more|greater|larger|higher|bigger|longer) than|no (?:less|fewer) than|exceeds?"
)
_BELOW = "at most|(?:less|fewer|smaller|lower|no more) than|up to"
_REACHES = re.compile(
    r"(?i)\b(?:add|sum|com|came|go|went|amount|round|total|bring|brought|ris|rose)\w*"
    r" (?:\w+ ){0,2}up to $"
)
_VERB = r"(?:is|are|be|was|it['’]s|just|well|has|costs?|takes?|somewhere) "
_BOUND = re.compile(
    rf"(?i)\b(?:(?P<above>{_ABOVE}|{_VERB}(?:over|above))"
    rf"|(?P<below>{_BELOW}|{_VERB}(?:under|below))|between|almost|nearly"
    r"|(?:half|third|quarter|root|multiple|factor) of|twice|double"
    r"|minus|plus|times|(?:divided|multiplied) by)(?: or equal to)? $"
)
_BOUND_AFTER = re.compile(
    r"(?i),? ?(?:(?P<above>or (?:more|above|higher|greater)|and (?:up|above)|at least\W*$|\+\W*$)"
    r"|(?P<below>or (?:less|fewer|below|lower)|at most\W*$))"
)
_ASKS_FOR = {
    "above": re.compile(r"(?i)\b(?:least|minimum|fewest|smallest|needs?|needed|must|required?)\b"),
    "below": re.compile(r"(?i)\b(?:most|maximum|greatest|largest|can|could)\b"),
}


def is_bounded(before: str, after: str, question: str) -> bool:
    """A question for the least number is rightly answered by "at least 4"."""
    if not (bound := _BOUND.search(before[-40:]) or _BOUND_AFTER.match(after)):
        return False
    if _REACHES.search(before[-40:]):
        return False
    return not (bound.lastgroup and _ASKS_FOR[bound.lastgroup].search(question))
