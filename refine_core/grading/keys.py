"""Telling which answers are the same, with no gold and no algebra, as a vote must."""

from functools import lru_cache

from refine_core.grading.math import choices, literal

_options = lru_cache(maxsize=16)(choices.find_options)


def answer_key(answer: str, question: str) -> str:
    """An option's letter, a number's exact value, or else the text without its styling."""
    options = _options(question)
    return (choices.named_letter(answer, options) if options else None) or literal.canonical(answer)
