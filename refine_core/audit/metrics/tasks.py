"""What an audit adds for labels and for JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from refine_core.audit.scored import Scored
from refine_core.audit.stats.intervals import Index
from refine_core.grading import json_values
from refine_core.grading.labels import normal_form

OTHER, NO_ANSWER = "(other)", "(no answer)"
Confusion = dict[str, dict[str, int]]
_MOST_CLASSES = 1000
_MOST_FIELDS = 100


@dataclass(frozen=True)
class Classes:
    """Each response's gold and given label, as places in `names`. -1 is none of them."""

    names: list[str]
    gold: Index
    given: Index

    @classmethod
    def of(cls, rows: Sequence[Scored]) -> Self | None:
        """If most are labels: `auto` gives a class such as `404` to another scorer."""
        scorers = [row.grade.scorer for row in rows if row.response.gold is not None]
        if 2 * scorers.count("label") <= len(scorers):
            return None
        golds = [None if row.correct is None else row.response.gold for row in rows]
        spellings = {normal_form(gold): gold for gold in reversed(golds) if gold is not None}
        places = {form: place for place, form in enumerate(sorted(spellings))}
        gold = [-1 if each is None else places[normal_form(each)] for each in golds]
        given = [
            own if row.correct else places.get(normal_form(row.grade.extracted or ""), -1)
            for row, own in zip(rows, gold, strict=True)
        ]
        return cls([spellings[form] for form in places], np.array(gold), np.array(given))

    def confusion(self, rows: Sequence[Scored]) -> Confusion:
        """Counts by gold, and then by what was given."""
        if len(self.names) > _MOST_CLASSES:
            return {}
        table: dict[str, Counter[str]] = {name: Counter() for name in self.names}
        for row, gold, given in zip(rows, self.gold.tolist(), self.given.tolist(), strict=True):
            stray = NO_ANSWER if row.grade.extracted is None else OTHER
            if gold >= 0:
                table[self.names[gold]][self.names[given] if given >= 0 else stray] += 1
        return {name: dict(counts.most_common()) for name, counts in table.items()}


@dataclass(frozen=True)
class JsonResult:
    is_valid: bool
    fields: dict[str, bool]
    field_accuracy: float

    @classmethod
    def of(cls, row: Scored) -> Self | None:
        if row.grade.scorer != "json" or row.correct is None:
            return None
        gold = json_values.parse_gold(row.response.gold or "")
        answer = json_values.parse(row.grade.extracted or "")
        fields = dict(json_values.right_fields(gold, gold if row.correct else answer))
        share = fmean(fields.values() or [row.correct])
        return cls(answer is not json_values.INVALID, fields, share)


def commonest_fields(results: Sequence[JsonResult | None]) -> list[str]:
    counts = Counter(name for result in results if result for name in result.fields)
    return [name for name, _ in counts.most_common(_MOST_FIELDS)]
