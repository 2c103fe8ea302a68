"""Sentences that have a number, and still give no answer."""

import re

from refine_core.grading import cues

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


def is_only_explained(said: list[str]) -> bool:
    """Whether a bare answer comes first, and no calculation or conclusion follows it."""
    if not BARE.fullmatch(said[0]) or said[0].endswith(".") or BARE.fullmatch(said[1]):
        return False
    rest = " ".join(said[1:])
    cues_against = (cues.CONCLUDES, cues.CORRECTS, cues.OFFERS_ANOTHER, cues.GIVES_UP)
    is_denied = re.search(cues.NEGATOR, rest)
    return not ("=" in rest or is_denied or any(cue.search(rest) for cue in cues_against))


def is_remark(sentence: str, question: str, is_first: bool) -> bool:
    if sentence.rstrip("*)").endswith("?") or cues.COURTESY.match(sentence):
        return bool(cues.COURTESY.match(sentence) or not cues.OPENS_ANOTHER.match(sentence))
    if is_first:
        return False
    text = sentence[-500:].lower()
    if _OPINION.search(text):
        return "but" not in text
    is_aside = "(" in text[:3] and re.fullmatch(r"[*_]*\(.*[^\W\d_]{2}.*\)[.*_]*", text)
    is_check = _CHECK.match(text) and not re.search(r"\b(?:answer|gives|get)\b", text)
    is_supposed = _SUPPOSITION.search(text) and not re.search(r"\b(?:would|will)\b", question)
    if not (is_aside or is_check or (is_supposed and not cues.CONCLUDES.match(text))):
        return False
    return not (cues.CORRECTS.search(text) or cues.OFFERS_ANOTHER.search(text))
