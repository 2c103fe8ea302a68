"""The reading rules of ReFIne's authors, faults included, for comparison with their figures."""

import re

from refine_core.data.math.boxes import last_box
from refine_core.grading.trace import CITABLE, TAGS, Structure

_LARGEST_EXPONENT = 10_000


def extract_answer(text: str) -> str | None:
    """The last box in any block, or else the last number, even that of the confidence line."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return last_box(text) or (numbers[-1] if numbers else None)


def compare(gold: str, answer: str) -> bool | None:
    """Return whether the two are equal, or None if math-verify decides."""
    gold, answer = gold.strip(), answer.strip()
    if gold == answer:
        return True
    for one, other in ((gold, answer), (answer, gold)):
        if based := re.fullmatch(r"(\d+)_\{\d+\}", one):
            return based[1] == other
    exponents = re.findall(r"\^\{?(\d+)", f"{gold} {answer}")
    return False if any(float(power) > _LARGEST_EXPONENT for power in exponents) else None


def read_structure(text: str) -> Structure:
    rest, in_order = text, True
    for tag in (f"<{slash}{name}>" for name in TAGS for slash in ("", "/")):
        _, found, rest = rest.partition(tag)
        in_order = in_order and bool(found)
    think, closed, _ = text.lower().partition("<think>")[2].partition("</think>")
    score = re.search(r"Confidence:\s*(\d{1,2})\s*/\s*10", text)
    return Structure(
        well_formed=in_order,
        filled=in_order,
        citations=frozenset(tag for tag in CITABLE if closed and f"<{tag}>" in think),
        confidence=min(int(score[1]) / 10, 1.0) if score else None,
    )
