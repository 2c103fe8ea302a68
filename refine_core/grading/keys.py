"""Telling which answers are the same, with no gold and no algebra, as a vote must."""

import json

from refine_core.grading import json_values, labels
from refine_core.grading.math import choices, literal


def answer_key(answer: str, question: str, scorer: str | None = "math") -> str:
    """One text for the answers that their scorer cannot tell apart."""
    if scorer == "label":
        return labels.normal_form(answer)
    if scorer == "json" and (value := json_values.parse(answer)) is not json_values.INVALID:
        return json.dumps(value, sort_keys=True, default=lambda number: [None, float(number)])
    if scorer not in ("math", None):
        return answer
    options = choices.find_options(question)
    return (choices.named_letters(answer, options) if options else None) or literal.canonical(
        answer
    )
