"""A job's data: the preferences, the audit's prompts, and the general text."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.problems import read_document
from refine_core.data.records import Answer, Preference, Problem
from refine_core.data.sources import load_training, source_of, weighted
from refine_core.methods.hindsight.settings import GeneralText, HindsightJob
from refine_core.stages.pairs import by_prompt, problem_of


@dataclass(frozen=True)
class Case:
    """One prompt of the audit, with all the pairs that any row gives for it."""

    problem: Problem
    pairs: list[tuple[Answer, Answer]]
    references: list[str]


def counts_by_source(
    job: HindsightJob, used: Sequence[Preference], reader: PreferenceReader
) -> dict[str, dict[str, int]]:
    """What each source adds after its weight and the limits, and what it could not."""
    records, pairs = Counter[str | None](), Counter[str | None]()
    for record in used:
        records[source_of(record)] += 1
        pairs[source_of(record)] += len(record.pairs)
    found = {}
    for source in job.data.train:
        name = source.name or source.path
        key = name if len(job.data.train) > 1 else None
        found[name] = {"rankings": records[key], "pairs": pairs[key], **reader.counts(source.path)}
    return found


def cases_of(records: Sequence[Preference]) -> list[Case]:
    """Comparisons of one prompt are not independent, so they count as one problem."""
    cases = []
    for own in by_prompt(records):
        pairs = [pair for record in own for pair in record.pairs]
        wins = Counter(better.text for better, _ in pairs)
        wins.subtract(worse.text for _, worse in pairs)
        best = [text for text, margin in wins.items() if margin == max(wins.values())]
        given = [*dict.fromkeys(record.reference for record in own if record.reference)]
        cases.append(Case(problem_of(own), pairs, given or best))
    return cases


def general_text(how: GeneralText, seed: int) -> tuple[list[str], list[str]]:
    """The texts to train on, and those that are held out for the audit.

    These are each source's last rows, since neighbouring rows are often of one article.
    """
    sources: list[list[str]] = [load_training(own, read_document, seed) for own in how.data]
    most = math.ceil(how.eval_size / len(sources))
    ends = [own[len(own) - min(most, len(own) // 10) :] for own in sources]
    held = [*dict.fromkeys(text for own in ends for text in own)]
    aside = set(held)
    kept = [[text for text in own if text not in aside] for own in sources]
    return weighted(how.data, kept, seed, "hindsight.general_text.data"), held
