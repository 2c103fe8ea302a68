"""The six-block trace: writing one, and reading what a response really contains.

A trace is not XML: a body may cite `<understanding>`, `<facts>` or `<plan>` as a bare tag.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from refine_core.grading.confidence import stated_confidence
from refine_core.grading.reasoning import after_reasoning

TAGS = ("understanding", "facts", "plan", "think", "final_answer", "self_assessment")
CITABLE = TAGS[:3]

_TAG = re.compile(rf"</?(?:{'|'.join(TAGS)})>")
_CITATION = re.compile(rf"<(?:{'|'.join(CITABLE)})>")
_CLOSING = re.compile(rf"</({'|'.join(TAGS)})>")
SIX_BLOCK_SIGN = re.compile(r"</?(?:understanding|final_answer|self_assessment)>")
CONFIDENCE = re.compile(
    r"Confidence[* ]{0,4}:[*\s]{0,4}(?P<score>[-+]?\d{1,9}(?:[.,]\d{1,9})?) ?/ ?10(?!\.?\d)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Structure:
    """What a response shows of the format."""

    well_formed: bool
    """Each block is there once, in order and not empty, with no text outside."""
    filled: bool
    """Each block is there and not empty, whatever else is wrong."""
    citations: frozenset[str]
    confidence: float | None


def render(blocks: Mapping[str, str]) -> str:
    """Write the given blocks in order."""
    return "\n\n".join(f"<{tag}>{blocks[tag]}</{tag}>" for tag in TAGS if tag in blocks)


def is_trace(text: str) -> bool:
    """Whether the text tries the six-block format, well or badly."""
    return SIX_BLOCK_SIGN.search(text) is not None


def find_blocks(text: str) -> dict[str, str]:
    """Return the body of each block that closes; of a repeated block, the last."""
    blocks, start = {}, 0
    for closing in _CLOSING.finditer(text):
        _, opened, body = text[start : closing.start()].partition(f"<{closing[1]}>")
        if opened:
            blocks[closing[1]] = body
        start = closing.end()
    return blocks


def without_tags(text: str) -> str:
    """Remove every tag that a body must not hold."""
    return _TAG.sub(lambda tag: tag[0] if _CITATION.fullmatch(tag[0]) else "", text)


def read_structure(text: str) -> Structure:
    blocks = find_blocks(text)
    filled = len(blocks) == len(TAGS) and all(
        re.search(r"\w", _TAG.sub("", body)) for body in blocks.values()
    )
    assessment = blocks.get("self_assessment", "") if is_trace(text) else after_reasoning(text)
    return Structure(
        well_formed=filled and _is_strict(text),
        filled=filled,
        citations=_citations(blocks.get("think", "")),
        confidence=stated_confidence(assessment),
    )


def stated_score(text: str) -> int | None:
    """Return X of the last `Confidence: X/10`, if it is a whole number from 0 to 10."""
    scores = CONFIDENCE.findall(text)
    return int(scores[-1]) if scores and scores[-1].isdecimal() and int(scores[-1]) <= 10 else None


def with_score(assessment: str, score: int) -> str:
    """Rewrite the number of the last confidence line, and nothing else."""
    start, end = list(CONFIDENCE.finditer(assessment))[-1].span("score")
    return f"{assessment[:start]}{score}{assessment[end:]}"


def whole_text(response: str, reasoning: str | None) -> str:
    """Put reasoning that a server returned apart back where the model wrote it."""
    if not reasoning or "</think>" in response:
        return response
    if "<think>" in reasoning:
        return f"{reasoning}</think>\n\n{response}"
    think = f"<think>{reasoning}</think>\n\n"
    before, tag, after = response.partition("<final_answer>")
    return before + think + tag + after if tag else think + response


def _is_strict(text: str) -> bool:
    rest = text
    for tag in TAGS:
        rest = rest.lstrip()
        if not rest.startswith(f"<{tag}>"):
            return False
        body, closed, rest = rest.removeprefix(f"<{tag}>").partition(f"</{tag}>")
        if not closed or without_tags(body) != body:
            return False
    return not rest.strip()


def _citations(think: str) -> frozenset[str]:
    """A tag counts as cited only on a line that also has two words or numbers."""
    return frozenset(
        tag
        for line in think.lower().splitlines()
        if "<" in line and len(re.findall(r"\w+", _TAG.sub(" ", line))) >= 2
        for tag in CITABLE
        if f"<{tag}>" in line
    )
