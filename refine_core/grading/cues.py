"""The words by which a reply denies, doubts or takes back an answer."""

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
