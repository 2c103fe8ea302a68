"""Responses with their grades and scores, in memory and in responses.jsonl."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

from refine_core.audit import catalog
from refine_core.audit.stats.intervals import Metric
from refine_core.data.records import Response
from refine_core.data.sources import SOURCE_COLUMN, source_of
from refine_core.errors import InputError, excerpt
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.grading.trace import whole_text
from refine_core.storage.files import write_jsonl
from refine_core.telemetry.progress import warn

RESPONSES = "responses.jsonl"
_GRADED_AT_ONCE = 10_000
_OF_RESPONSE = ("id", "question", "gold", "response", "reasoning", "tokens", "truncated")
_OF_GRADE = ("extracted", "verdict", "confidence", "well_formed", "attempted")


@dataclass(frozen=True, slots=True)
class Scored:
    response: Response
    grade: Grade
    scores: dict[str, float] = field(default_factory=dict)
    """What probes, the judge and the method measured of this response, by metric."""
    sequel: list[tuple[str, str]] = field(default_factory=list)
    """What followed the response, such as feedback and a repair, each with its label."""

    @property
    def problem(self) -> str:
        return str(self.response.id)

    @property
    def correct(self) -> bool | None:
        return None if self.grade.verdict == "unscored" else self.grade.verdict == "correct"

    @property
    def text(self) -> str:
        return whole_text(self.response.response, self.response.reasoning)

    def note(self, **scores: float | None) -> None:
        self.scores.update({name: float(v) for name, v in scores.items() if v is not None})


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
        found.explain(["train_overlap_rate"], "the training data is not given")
        return found


def score(responses: Sequence[Response], rules: Rules) -> list[Scored]:
    rows: list[Scored] = []
    for start in range(0, len(responses), _GRADED_AT_ONCE):
        part = responses[start : start + _GRADED_AT_ONCE]
        rows += map(Scored, part, grade_all(part, rules=rules))
    reasons = Counter(row.grade.reason for row in rows if row.response.gold is not None)
    for reason, count in reasons.items():
        if reason:
            warn(f"{count} of {len(rows)} responses are unscored ({reason}).")
    return rows


def by_problem(rows: Iterable[Scored]) -> dict[str, list[Scored]]:
    samples: dict[str, list[Scored]] = {}
    for row in rows:
        samples.setdefault(row.problem, []).append(row)
    return samples


def write_rows(folder: Path, rows: Iterable[Scored], column: str | None, rules: Rules) -> None:
    """With golds, these lines can be audited again. `column` is the one to group by."""

    def line(row: Scored) -> dict[str, Any]:
        return (
            ({SOURCE_COLUMN: source} if (source := source_of(row.response)) else {})
            | ({column: row.response.columns.get(column)} if column else {})
            | {name: getattr(row.response, name) for name in _OF_RESPONSE}
            | {name: getattr(row.grade, name) for name in _OF_GRADE}
            | {"citations": sorted(row.grade.citations), "reason": row.grade.reason}
            | {"rules": rules, "scores": row.scores}
            | ({"sequel": row.sequel} if row.sequel else {})
        )

    write_jsonl(folder / RESPONSES, map(line, rows))


def take_over_scores(rows: Sequence[Scored], rules: Rules, found: Findings) -> None:
    """Keep what probes and judges found, if the rows come from an audit's responses.jsonl."""
    others = 0
    for row in rows:
        line = row.response.columns
        if line.get("rules") in get_args(Rules) and isinstance(line.get("scores"), dict):
            if line["rules"] != rules:
                others += bool(line["scores"])
                continue
            for name, value in line["scores"].items():
                if not _is_score(name, value):
                    raise InputError(
                        f"The response {excerpt(row.response.id)} has the score {excerpt(name)} "
                        f"of {excerpt(value)}, which no audit gives. Remove it."
                    )
                row.scores[name] = float(value)
    kept = {name for row in rows for name in row.scores}
    for section in catalog.SECTIONS.values():
        if kept & section.keys():
            found.explain(section.keys() & found.reasons.keys(), "the earlier audit had no figure")
    if others:
        found.warnings.append(
            f"The probes' and the judge's scores of {others} responses are left out, "
            "as they were made under other rules."
        )


def _is_score(name: str, value: Any) -> bool:
    if catalog.listed_as(name) not in catalog.SCORES or not isinstance(value, int | float):
        return False
    low, high = catalog.RANGES[catalog.entry(name).kind]
    return math.isfinite(value) and bool(low <= value <= high)


def read_rows(folder: Path) -> list[Scored]:
    path, rows = folder / RESPONSES, []
    try:
        with path.open(encoding="utf-8") as file:
            for line in file:
                rows.append(_row(json.loads(line)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Run the audit again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path}, line {len(rows) + 1} is damaged. Run the audit again.") from None
    return rows


def _row(line: dict[str, Any]) -> Scored:
    if not all(isinstance(line[name], str) for name in ("question", "response")):
        raise TypeError
    if not all(_is_score(*score) for score in line["scores"].items()):
        raise ValueError
    grade = {name: line[name] for name in _OF_GRADE}
    grade["confidence"] = grade["confidence"] and float(grade["confidence"])
    return Scored(
        Response(**{name: line[name] for name in _OF_RESPONSE}, columns=line),
        Grade(**grade, citations=frozenset(line["citations"]), reason=line["reason"]),
        line["scores"],
        [(str(label), str(text)) for label, text in line.get("sequel", [])],
    )
