"""The words by which a reply denies, doubts, bounds or takes back an answer, or only remarks."""

import re


def _pattern(words: str) -> re.Pattern[str]:
    return re.compile(words, re.IGNORECASE)


NEGATOR = r"(?:\b(?:not|never|cannot|neither|nor|no longer)|n['’]t)\b"
HEDGES = "maybe|perhaps|possibly|probably|alternatively"
_EXCLUDES = (
    r"\b(?:rather than|instead of|other than|except|anything but|unlike|differs from"
    r"|different from|as opposed to|rul(?:e|es|ed|ing) out|eliminat(?:e|es|ed|ing)|doubt"
    r"|no way|false that|(?:mistake|wrong) to)"
)
_FILLER = (
    r"(?:be|been|equals?|equal to|to|exactly|just|quite|really|actually|possibly|necessarily|think"
    r"|believe|say|sure|certain|know|tell|if|whether|that|it|it['’]s|is|are|there|the|an?|answer"
    r"|result|total|option|choice|choose|pick|[a-z] =)"
)
_WRONG = r"(?:wrong|incorrect|false|a mistake|an error|impossible|unlikely|ruled out|too \w+)"

_DENIES_NEXT = _pattern(
    rf"(?:(?:{NEGATOR}|{_EXCLUDES})(?:[ ,]+{_FILLER}){{0,6}}|{NEGATOR} (?:think|believe)[a-z' ]*)"
    r"[ :]*$"
)
_DENIES_VERB = _pattern(rf"{NEGATOR} [a-z]+ $")
_DENIES_LAST = _pattern(
    rf",? *(?:[a-z]+ )?(?:(?:is|was|would be|seems) (?:\w+ly )?{_WRONG}"
    r"|(?:is not|isn['’]t|cannot be|can['’]t be|would not be)"
    r" (?:it|right|correct|possible|the \w+))"
)
_NEGATION = _pattern(rf"{NEGATOR}|\b(?:left|remain)")
_RETRACTION = _pattern(
    r"(?:^|(?<=[.!?] )|(?<=\n)|(?<=, )(?=but |no,))"
    r"(?:(?:wait|but|no|actually|hmm|oops|oh)\W{1,3}){0,4}"
    r"(?:(?:that|this)(?:['’]s| is| was) (?:wrong|incorrect|not right|not correct|a mistake)"
    r"|I (?:made (?:a mistake|an error)|was wrong)|scratch that|correction:)"
    r"|\b(?:actually|wait|sorry|oops|on second thought)\W{1,3}(?:no\W{1,3})?"
    r"(?=(?:it['’]s|it is|it should be|the answer is|there are|I meant?|make that)"
    r"(?: \S+){1,3} *(?:[.!\n]|$)|\d)"
)
# Without these, the slower patterns above need not run.
_RETRACTION_WORDS = re.compile(
    "wrong|correct|right|mistake|error|scratch|actual|wait|sorry|oops|thought"
)
_DENIAL_WORDS = re.compile(
    "no|n['’]t|ne[vi]|than|instead|except|but|unlike|diff|oppo|out|elim|doubt|false|mistake|wrong"
)

REPORTS = _pattern(
    rf"(?:{NEGATOR} \w+|\b(?:false|claim\w*|said|says|thought|thinks|if|whether|way|doubt))"
    r"(?: that)? the (?:\w+ )?$"
)
"""Before "answer is", these make it someone else's answer, or none."""
GIVES_UP = _pattern(
    r"\b(?:unknown|unsure|no idea|give up|n/a|sorry"
    r"|(?:not|cannot|\w+n['’]t) (?:know|sure|tell|say|solve|help|be determined))\b"
)
CORRECTS = _pattern(
    r"\b(?:wait|but|however|actually|instead|mistake|wrong|incorrect|correct(?:ion|ed|ing)|oops"
    r"|sorry|should be|no,)"
)
CONCLUDES = _pattern(
    r"\b(?:so|therefore|thus|hence|overall|final(?:ly)?|in (?:total|conclusion))\b"
)
OFFERS_ANOTHER = _pattern(
    rf"\b(?:or|either|{HEDGES}|(?:could|might|may|can) (?:also|just as well) be"
    r"|another (?:possib\w+|option|answer))\b"
)
OPENS_ANOTHER = _pattern(
    rf"\W*(?:or|alternatively|(?:it|that) (?:could|might|may) (?:also )?be|{HEDGES})\b"
)
COURTESY = _pattern(
    r"\W*(?:let me know|feel free|please let|(?:I )?hope|would you|do you|want |need (?:any"
    r"|more)|if you(?:['’]d| would| have| need| want| like)|maybe you|generated in"
    r"|thanks|thank you|happy to|good luck|sure\W*$|certainly\W*$|okay\W*$|of course\W*$)"
)
REASON = _pattern(
    r",? (?:because|since|which|given that|due to|although|though|whereas)\b|, as\b| as shown\b"
)
_SENTENCE_END = re.compile(
    r"(?=[\n ])(?:\n\s*|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[ap]\.m\.)"
    r"(?<!\b(?:St|Mr|Ms|Dr|Mt|Jr|vs)\.)(?<!\bMrs\.)(?<!i\.e\.)(?<!e\.g\.) +"
    r"|(?<=[.!?]\)) +|(?<=\b[A-Z]\.) +(?=(?:It|The|This|That|Or|Option|So|But|I)\b))"
)

# Words that make a value a bound, or a part of a calculation.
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

# Sentences that have a number, and still give no answer.
_CHECK = re.compile(
    r"\W*(?:(?:let['’]s|let me|to|i|we|have|can|quick|sanity|double)[ -])*"
    r"(?:check|verif|confirm|recount|tested|note:|this assumes)"
    r"|.*\b(?:i|me|this|that)\b.*\d (?:\w+ )?(?:steps|ways|methods|times|attempts|tries)\W*$"
)
_OPINION = re.compile(
    r"\b(?:some|many|others|people|students) (?:\w+ ){0,2}(?:say|think|guess|answer|get)\b"
    r"|common(?:ly)? (?:mistake|wrong|error)"
)
_SUPPOSITION = re.compile(r"\bif\b[^=]*\b(?:would|might)\b[^=]*$")
BARE = re.compile(r"[-*•\s]*[$€£]?\d[\d,./]*%?[*.\s]*")


def sentences(text: str) -> list[str]:
    return [part for part in map(str.strip, _SENTENCE_END.split(text)) if part]


def is_denied(before: str, after: str, question: str = "") -> bool:
    """Of what stands between the two. "She did not sell 5" answers "How many did she not sell?"."""
    if _DENIES_LAST.match(after):
        return True
    if not _DENIAL_WORDS.search(before := before[-80:].lower()):
        return False
    return bool(
        _DENIES_NEXT.search(before)
        or (_DENIES_VERB.search(before) and not _NEGATION.search(question))
    )


def after_retractions(text: str) -> str:
    """What is left once the reply has said that it was wrong."""
    found = [*_RETRACTION.finditer(text)] if _RETRACTION_WORDS.search(text.lower()) else []
    return text[found[-1].end() :] if found else text


def is_bounded(before: str, after: str, question: str) -> bool:
    """A question for the least number is rightly answered by "at least 4"."""
    if not (bound := _BOUND.search(before[-40:]) or _BOUND_AFTER.match(after)):
        return False
    if _REACHES.search(before[-40:]):
        return False
    return not (bound.lastgroup and _ASKS_FOR[bound.lastgroup].search(question))


def is_only_explained(said: list[str]) -> bool:
    """Whether a bare answer comes first, and no calculation or conclusion follows it."""
    if not BARE.fullmatch(said[0]) or said[0].endswith(".") or BARE.fullmatch(said[1]):
        return False
    rest = " ".join(said[1:])
    cues_against = (CONCLUDES, CORRECTS, OFFERS_ANOTHER, GIVES_UP)
    is_denied = re.search(NEGATOR, rest)
    return not ("=" in rest or is_denied or any(cue.search(rest) for cue in cues_against))


def is_remark(sentence: str, question: str, is_first: bool) -> bool:
    if sentence.rstrip("*)").endswith("?") or COURTESY.match(sentence):
        return bool(COURTESY.match(sentence) or not OPENS_ANOTHER.match(sentence))
    if is_first:
        return False
    text = sentence[-500:].lower()
    if _OPINION.search(text):
        return "but" not in text
    is_aside = "(" in text[:3] and re.fullmatch(r"[*_]*\(.*[^\W\d_]{2}.*\)[.*_]*", text)
    is_check = _CHECK.match(text) and not re.search(r"\b(?:answer|gives|get)\b", text)
    is_supposed = _SUPPOSITION.search(text) and not re.search(r"\b(?:would|will)\b", question)
    if not (is_aside or is_check or (is_supposed and not CONCLUDES.match(text))):
        return False
    return not (CORRECTS.search(text) or OFFERS_ANOTHER.search(text))
