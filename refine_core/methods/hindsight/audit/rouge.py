"""ROUGE on lower-cased runs of letters and digits, without stemming."""

import re
from collections.abc import Sequence
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer

_NAMES = {"rouge1": "rouge_1", "rouge2": "rouge_2", "rougeL": "rouge_l"}


class _Words:
    """The library's own tokenizer drops every letter beyond a to z."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())


_SCORER = RougeScorer([*_NAMES], tokenizer=_Words())


def rouge(candidate: str, references: Sequence[str]) -> dict[str, float]:
    """Each F1 against the reference that suits it best, and their mean, by metric."""
    found = _SCORER.score_multi(references, candidate)
    scores = {name: float(found[key].fmeasure) for key, name in _NAMES.items()}
    return scores | {"rouge": fmean(scores.values())}
