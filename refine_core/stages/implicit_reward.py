"""A policy's audit on pairs, by how much likelier it makes each answer than a reference does."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import figures_of, on_answers, on_reasoning
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import by_id
from refine_core.context import Context
from refine_core.data.records import WEIGHT, Preference
from refine_core.data.sources import Splits
from refine_core.generation.chat import Chat
from refine_core.models.labels import Labelled, label_count
from refine_core.stages import pairs
from refine_core.stages.audit import Measure
from refine_core.stages.pairs import Ranking
from refine_core.telemetry.progress import Progress

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

_BY_LIKELIHOOD = "preference_accuracy_likelihood"
LIKELIHOOD = {
    _BY_LIKELIHOOD: MetricSpec(
        "Pairs whose better answer is likelier per token, as the model is served",
        1,
        "fraction",
        compared_as="how often the better answer is the likelier one",
        of_pairs=True,
    )
}
METRICS = pairs.METRICS | section("Preferences", LIKELIHOOD, "Judged quality")

Scores = list[tuple[float, int] | None]
"""For each answer, its log-probability and its tokens; None if the model cannot read so much."""


def verdict(report: Report) -> Iterator[str]:
    figures = figures_of(report)
    yield from pairs.on_pairs(report, "The implicit reward")
    if "accuracy" in figures:
        yield from on_answers(report, figures)
    yield from on_reasoning(report, figures)


def labelled_answers(chat: Chat, ranking: Ranking) -> list[Labelled]:
    """The prompt with each answer. Only that and its end token have labels."""
    prompt, tools = [turn | {WEIGHT: 0} for turn in ranking.problem.prompt], ranking.problem.tools
    replies = ({"role": "assistant", "content": text} for text in ranking.answers)
    return [chat.labelled([*prompt, reply], tools)[0] for reply in replies]


def measure_pairs(
    context: Context[Any], splits: Splits[Preference], reference: str, final: str
) -> Measure:
    """Return what adds `METRICS` to the audit of `final` or a baseline on `asked_once`'s problems.

    All ranks call it before they open a model, since it loads each in turn, and `reference` too.
    """
    import torch

    rankings, longer = pairs.rankings_of(splits.eval), pairs.longer_wins(splits.train)
    scores = {}  # By the key of the model's journal, which its generator has too.
    for stage in dict.fromkeys([reference, *context.job.audit.baselines, final]):
        scores[context.journal(stage).key] = _scores(context, stage, rankings)
        gc.collect()
        torch.cuda.empty_cache()
    before = scores[context.journal(reference).key]

    def measure(_: Context[Any], generator: "TokenGenerator", audited: ModelAudit) -> None:
        after, samples = scores[generator.journal.key], by_id(audited.rows)
        rewards = [
            [new[0] - old[0] if new and old else None for new, old in zip(*both, strict=True)]
            for both in zip(after, before, strict=True)
        ]
        pairs.note_pairs(audited, rankings, rewards, longer, METRICS)
        audited.found.notes.append(
            f"An answer's reward is its log-probability less that under the {reference} model. "
            "A tie counts half, so that model itself gets 0.5."
        )
        for ranking, own in zip(rankings, after, strict=True):
            share = ranking.accuracy([each[0] / each[1] if each else None for each in own])
            samples[str(ranking.problem.id)][0].note(**{_BY_LIKELIHOOD: share})

    return measure


def _scores(context: Context[Any], stage: str, rankings: Sequence[Ranking]) -> list[Scores]:
    """In fp32, since rounding to bf16 moves a log-probability by more than a small update does."""
    from refine_core.generation.local import LocalGenerator
    from refine_core.models.loading import ModelSpec
    from refine_core.models.logprobs import total_logprobs

    spec = replace(ModelSpec.of(context.job, context.model_of(stage)), precision="fp32")
    generator = LocalGenerator.load(spec, 1, context.journal(stage))
    groups: list[dict[int, Labelled]] = []
    with Progress(None, len(rankings), is_setup=True) as progress:
        for ranking in rankings:
            rows = enumerate(labelled_answers(generator.chat, ranking))
            groups.append({n: row for n, row in rows if len(row[0]) <= generator.context})
            progress.advance()
    given = [[*group.values()] for group in groups]
    title = f"passes of {stage} over the pairs"
    scored = total_logprobs(generator.model, given, title, generator.journal)
    found = []
    for ranking, group, logprobs in zip(rankings, groups, scored, strict=True):
        known = {n: (x, label_count(group[n])) for n, x in zip(group, logprobs, strict=True)}
        found.append([*map(known.get, range(len(ranking.answers)))])
    return found
