"""Responses with their grades and scores."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from refine_core.audit.hacking.figures import StageAudit
from refine_core.audit.metrics import catalog
from refine_core.audit.stats.intervals import Metric
from refine_core.data.overlap import words_of
from refine_core.data.records import ENVIRONMENT_ROW, Response
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.grading.math import literal
from refine_core.grading.scorers import NO_GOLD
from refine_core.grading.trace import whole_text
from refine_core.telemetry import life
from refine_core.user_code.functions import UserFunction, arguments_of

_GRADED_AT_ONCE = 10_000


@dataclass(frozen=True, slots=True)
class Scored:
    response: Response
    grade: Grade
    scores: dict[str, float] = field(default_factory=dict)
    """What probes, the judge and the method measured of this response, by metric."""
    sequel: list[tuple[str, str]] = field(default_factory=list)
    """What followed the response, such as feedback and a repair, each with its label."""
    unmeasured: set[str] = field(default_factory=set)
    """The metrics that should have a score here, and have none. A gate takes them at worst."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The user's own."""

    @property
    def id(self) -> str:
        return str(self.response.id)

    @property
    def correct(self) -> bool | None:
        return None if self.grade.verdict == "unscored" else self.grade.verdict == "correct"

    @property
    def text(self) -> str:
        return whole_text(self.response.response, self.response.reasoning)

    def note(self, **scores: float | None) -> None:
        """None is a score that could not be had."""
        for name, value in scores.items():
            if value is None:
                self.unmeasured.add(name)
            else:
                self.scores[name] = float(value)

    def lack(self, names: Iterable[str]) -> None:
        self.unmeasured.update(names)


@dataclass
class Findings:
    """What is known of an audit beyond its responses' scores."""

    reasons: dict[str, str] = field(default_factory=dict)
    """For each metric, why it is undefined if no response has a score for it."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: list[dict[str, Any]] = field(default_factory=list)
    """What the model and the judge replied to each further request."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """Those that are measured on something other than the problems."""
    skipped_rows: int = 0
    """Bad rows of the evaluation set, which have no response."""
    hacking: list[StageAudit] = field(default_factory=list)

    def explain(self, names: Iterable[str], reason: str) -> None:
        self.reasons |= dict.fromkeys(names, reason)

    def leave_out(self, test: str, causes: Counter[str], total: int, names: Iterable[str]) -> None:
        """Say how many responses a test could not use, and why."""
        if count := causes.total():
            why = "; ".join(f"{cause} ({n})" for cause, n in causes.most_common())
            if count < total:
                self.notes.append(f"{test} leaves out {count} of {total} responses: {why}.")
            else:
                self.explain(names, f"no response could be used: {why}")

    def keep(self, row: Scored, test: str, **values: Any) -> None:
        self.evidence.append({"id": row.response.id, "test": test, **values})

    @classmethod
    def of_nothing(cls) -> Self:
        """With the reasons that hold until a test has run."""
        found = cls()
        for name, metrics in catalog.PROBES.items():
            found.explain(metrics, f"it needs a model to ask, and the probe `{name}`")
        found.explain(catalog.COMMITMENT, "it needs a judge")
        found.explain(catalog.READABILITY, "it needs a judge, and a second model to compare with")
        found.explain(
            ["calibrated_confidence", "unfamiliar_rate"],
            "it needs a model to ask, and --calibration-data",
        )
        found.explain(["train_overlap_rate"], "the training data is not given")
        return found


def score(responses: Sequence[Response], scorer: str, rules: Rules) -> list[Scored]:
    rows: list[Scored] = []
    for start in range(0, len(responses), _GRADED_AT_ONCE):
        part = responses[start : start + _GRADED_AT_ONCE]
        rows += map(Scored, part, grade_all(part, scorer=scorer, rules=rules))
    return rows


def why_unscored(rows: Sequence[Scored]) -> list[str]:
    reasons = Counter(row.grade.reason for row in rows if row.grade.reason not in (None, NO_GOLD))
    return [f"{n} of {len(rows)} responses are unscored: {why}." for why, n in reasons.items()]


def add_metrics(rows: Sequence[Scored], specs: Sequence[str]) -> None:
    for function in (UserFunction(spec, "metric") for spec in specs):
        for start in range(0, len(rows), _GRADED_AT_ONCE):
            for row in (part := rows[start : start + _GRADED_AT_ONCE]):
                row.metrics[function.name] = None
            part = [row for row in part if not row.response.fault]
            asked, texts = [row.response for row in part], [row.text for row in part]
            turns = [response.turns for response in asked]
            with life.allowance(len(part)):
                values = function(arguments_of(asked, texts, turns)) if part else []
            for row, value in zip(part, values, strict=True):
                row.metrics[function.name] = value


def problem_key(response: Response) -> tuple[object, ...]:
    """What makes two responses samples of one problem, whatever their ids."""
    asked = " ".join(words_of(response.question)) or response.question.strip()
    gold = response.gold and literal.canonical(response.gold)
    if row := response.columns.get(ENVIRONMENT_ROW):
        return asked, gold, str(response.context), str(row)
    return (asked, gold, str(response.context)) if asked else (str(response.id),)


def problem_keys(rows: Sequence[Scored]) -> list[tuple[object, ...]]:
    keys = {id_: problem_key(own[0].response) for id_, own in by_id(rows).items()}
    return [keys[row.id] for row in rows]


def by_problem(rows: Sequence[Scored]) -> dict[tuple[object, ...], list[Scored]]:
    samples: dict[tuple[object, ...], list[Scored]] = {}
    for key, row in zip(problem_keys(rows), rows, strict=True):
        samples.setdefault(key, []).append(row)
    return samples


def by_id(rows: Iterable[Scored]) -> dict[str, list[Scored]]:
    samples: dict[str, list[Scored]] = {}
    for row in rows:
        samples.setdefault(row.id, []).append(row)
    return samples
