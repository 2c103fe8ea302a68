"""Preferences as stages use them: grouped by prompt, split by prompt, and audited pair by pair."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from refine_core.audit.metrics.catalog import MetricSpec, Specs, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import figures_of
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import by_id
from refine_core.config.job import Job
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.records import Preference, Problem
from refine_core.data.sources import Splits, hold_out, load_all, load_splits, prompt_of
from refine_core.stages.base import Inputs
from refine_core.stages.data import JobData

_PAIRS = {
    "preference_accuracy": MetricSpec(
        "Pairs whose better answer gets the higher reward; each prompt counts once",
        1,
        "fraction",
        by_group=True,
        flag_low="prefers the worse answer",
        of_pairs=True,
    ),
    "length_baseline_accuracy": MetricSpec(
        "The same, if length decides in the direction that is more often right in training",
        kind="fraction",
        by_group=True,
        of_pairs=True,
    ),
    "preference_accuracy_over_length": MetricSpec(
        "The first of these two minus the second", 1, "signed"
    ),
}
METRICS = section("Preferences", _PAIRS, "Judged quality")


@dataclass(frozen=True)
class Ranking:
    """All that the rows say of one prompt. Its pairs are not independent, and may conflict."""

    problem: Problem
    answers: list[str]
    """Each text once."""
    pairs: list[tuple[int, int]]
    """The places of a better and a worse answer, as often as the rows give them. Ties give none."""

    def accuracy(self, rewards: Sequence[float | None]) -> float | None:
        """The share of pairs that `rewards` put in order, among those that have both rewards."""
        both = ((rewards[better], rewards[worse]) for better, worse in self.pairs)
        known = [above(a, b) for a, b in both if a is not None and b is not None]
        return fmean(known) if known else None


def above(better: float, worse: float) -> float:
    """A pair's score, in which a tie counts half."""
    return 0.5 if better == worse else float(better > worse)


def opening_of(turns: Preference | Problem) -> str:
    """A dialogue gives a row for each of its replies, and all must fall on one side of a split."""
    return next(str(turn["content"]) for turn in turns.prompt if turn["role"] == "user")


def load_pairs(job: Job) -> tuple[Splits[Preference], list[PreferenceReader]]:
    """With the readers of data.train and of data.eval, which on the hub may have one name."""
    of_train, of_eval = readers = [PreferenceReader(strict=True) for _ in range(2)]
    return load_splits(job.data, of_train, job.seed, opening_of, of_eval, job.scorer), readers


def preference_data(job: Job) -> JobData[Preference]:
    """The job's `data` as records that each have a better and a worse answer."""

    def load() -> Splits[Preference]:
        splits, readers = load_pairs(job)
        for reader in readers:
            reader.warn()
        return splits

    reader = PreferenceReader(strict=True)
    return JobData(load, partial(load_all, layout=reader, seed=job.seed, scorer=job.scorer))


@dataclass(frozen=True)
class _AskedOnce(JobData[Any]):
    whole: Callable[[], Inputs] = Inputs

    def inputs(self) -> Inputs:
        return self.whole()


def asked_once(data: JobData[Preference]) -> JobData[Any]:
    """For `audit_stage`, which is to ask each prompt once, however many rows compare answers."""

    def load() -> Splits[Any]:
        splits: Splits[Any] = data.splits
        return replace(splits, eval=[*map(problem_of, by_prompt(splits.eval))])

    return _AskedOnce(load, data.read, data.inputs)


def by_prompt(records: Sequence[Preference]) -> list[list[Preference]]:
    groups: dict[str, list[Preference]] = {}
    for record in records:
        groups.setdefault(prompt_of(record), []).append(record)
    return [*groups.values()]


def problem_of(records: Sequence[Preference]) -> Problem:
    """Of records with one prompt. It has the first one's id."""
    gold = next((record.gold for record in records if record.gold is not None), None)
    return replace(records[0].last_question(), gold=gold)


def rankings_of(records: Sequence[Preference]) -> list[Ranking]:
    rankings = []
    for own in by_prompt(records):
        texts = [(better.text, worse.text) for record in own for better, worse in record.pairs]
        answers = [*dict.fromkeys(text for pair in texts for text in pair)]
        places = {text: place for place, text in enumerate(answers)}
        pairs = [(places[better], places[worse]) for better, worse in texts]
        rankings.append(Ranking(problem_of(own), answers, pairs))
    return rankings


def hold_out_rankings(
    rankings: Sequence[Ranking], limit: int, seed: int
) -> tuple[list[Ranking], list[Ranking]]:
    """Set aside a tenth of the dialogues, at most `limit`, each with all of its prompts."""
    kept, held = hold_out(
        rankings, limit, seed, lambda x: opening_of(x.problem), lambda x: prompt_of(x.problem)
    )
    aside = {opening_of(each.problem) for each in held}
    return kept, [each for each in rankings if opening_of(each.problem) in aside]


def longer_wins(train: Sequence[Preference]) -> bool:
    """The direction of the length baseline. Taken from the audited rows, it would flatter it."""
    shares = [each.accuracy([*map(len, each.answers)]) or 0 for each in rankings_of(train)]
    return sum(shares) >= len(shares) / 2


def on_baseline(longer: bool) -> str:
    return (
        f"The length baseline picks the answer with {'more' if longer else 'fewer'} characters, "
        "which is more often right on the training rows."
    )


def pair_scores(
    ranking: Ranking, rewards: Sequence[float | None], longer: bool
) -> dict[str, float | None]:
    """A prompt's value of each of `METRICS`. An answer that is too long to score has None."""
    lengths = [
        None if reward is None else len(text) * (1 if longer else -1)
        for text, reward in zip(ranking.answers, rewards, strict=True)
    ]
    own, baseline = ranking.accuracy(rewards), ranking.accuracy(lengths)
    gain = None if own is None or baseline is None else own - baseline
    return dict(zip(METRICS, (own, baseline, gain), strict=True))


def note_pairs(
    audited: ModelAudit,
    rankings: Sequence[Ranking],
    rewards: Sequence[Sequence[float | None]],
    longer: bool,
    metrics: Specs = METRICS,
) -> None:
    """Add `METRICS` to an audit of the rankings' problems. Each one's first sample carries them.

    `metrics` also has any others that are missing when no pair can be read.
    """
    samples, found, left_out = by_id(audited.rows), audited.found, 0
    for ranking, own in zip(rankings, rewards, strict=True):
        samples[str(ranking.problem.id)][0].note(**pair_scores(ranking, own, longer))
        left_out += sum(own[a] is None or own[b] is None for a, b in ranking.pairs)
    total = sum(len(ranking.pairs) for ranking in rankings)
    found.explain(metrics, "every pair is too long for the model")
    found.notes.append(
        f"The preference accuracy counts each of {len(rankings)} prompts once, over {total} pairs. "
        + on_baseline(longer)
    )
    if left_out:
        found.warnings.append(
            f"{left_out} of {total} pairs are left out, as the model cannot read so much."
        )


def on_pairs(report: Report, subject: str) -> Iterator[str]:
    """A verdict's sentences on `METRICS`. `subject` names what gave the rewards."""
    figures = figures_of(report)
    if not (share := figures.get("preference_accuracy")):
        reason = report.metrics["preference_accuracy"].reason
        yield f"The preference accuracy is unknown, as {reason}."
        return
    chance = "" if share.low > 0.5 else " That is not shown to beat a coin."
    yield f"{subject} picks the better answer in {share} of pairs.{chance}"
    if baseline := figures.get("length_baseline_accuracy"):
        gain = figures["preference_accuracy_over_length"]
        shown = "beats" if gain.low > 0 else "falls short of" if gain.high < 0 else ""
        yield f"Length alone picks it in {baseline}. " + (
            f"The model {shown} that." if shown else "The model is not shown to differ from that."
        )
