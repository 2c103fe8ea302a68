"""report.json: of an audit, of a comparison, or of a judge's check."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from refine_core.audit.gates import Outcome
from refine_core.audit.hacking.figures import StageAudit
from refine_core.audit.metrics.catalog import Catalog, MetricSpec
from refine_core.audit.metrics.compute import Metrics, OverRuns
from refine_core.audit.metrics.tasks import Confusion
from refine_core.audit.report.curves import Curve
from refine_core.audit.stats.abstention import Point
from refine_core.audit.stats.calibration import Bin
from refine_core.errors import InputError
from refine_core.grading.grader import Rules
from refine_core.storage.files import write_json

FORMAT_VERSION = 1
FILE = "report.json"
Kind = Literal["audit", "comparison", "judge"]


@dataclass(frozen=True)
class Abstention:
    max_error: float = 0.1
    threshold: float | None = None
    curve: list[Point] = field(default_factory=list)
    confidence: Literal["stated", "calibrated"] = "stated"
    """Which one the thresholds are of."""


@dataclass(frozen=True)
class Gain:
    """What changed between two models of a job."""

    before: str
    after: str
    metrics: Metrics
    """The paired differences of those that both have, with `fixed_rate` and `broken_rate`."""
    fixed: int
    broken: int
    clear: list[str]
    """The differences that hold up when all of the report's are allowed for."""

    @property
    def folder(self) -> str:
        """Of the whole comparison, within the audit's. No stage can have this name."""
        return f"{self.after}-vs-{self.before}"


@dataclass(frozen=True)
class StageVerdict:
    """Of an audit that an earlier stage of the run made, in the folder of that name."""

    stage: str
    findings: list[str]
    """Its sentences, the main one first."""
    gates: list[Outcome]
    warnings: list[str]


@dataclass(frozen=True)
class Report:
    subject: str
    metrics: Metrics
    kind: Kind = "audit"
    responses: int = 0
    problems: int = 0
    rules: Rules = "strict"
    scorer: str | None = None
    """The one that gave the verdicts, or `auto` if that chose several. None for a method's own."""
    scorers: dict[str, int] = field(default_factory=dict)
    """How many responses each one judged."""
    scorer_sha256: str | None = None
    """Of the file of the user's own."""
    skipped_rows: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    """How the model was asked, unless its responses were given."""
    judge: str | None = None
    gates: list[Outcome] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    over_runs: dict[str, OverRuns] = field(default_factory=dict)
    reliability: list[Bin] = field(default_factory=list)
    calibrated_reliability: list[Bin] = field(default_factory=list)
    abstention: Abstention | None = None
    confusion: Confusion = field(default_factory=dict)
    fields: Metrics = field(default_factory=dict)
    """The accuracy of each field of JSON."""
    group_by: str | None = None
    groups: dict[str, Metrics] = field(default_factory=dict)
    baselines: dict[str, Metrics] = field(default_factory=dict)
    """Of a job's earlier models; in a comparison, of A and B on the problems that they share."""
    gains: list[Gain] = field(default_factory=list)
    stage_audits: list[StageVerdict] = field(default_factory=list)
    hacking: list[StageAudit] = field(default_factory=list)
    """Of each RL stage of a job."""
    curves: list[Curve] = field(default_factory=list)
    definitions: dict[str, MetricSpec] | None = None
    """Of the method's own metrics, so that the report opens without it. 0.1.0 stored none."""
    verdict: list[str] = field(default_factory=list)
    """The method's own sentences, in place of the usual ones."""

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.definitions)

    def write(self, folder: Path) -> None:
        def without_empty_reasons(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in items if (name, value) != ("reason", None)}

        values = asdict(self, dict_factory=without_empty_reasons)
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, **values})

    @staticmethod
    def read(folder: Path, migrate: "Migration | None" = None) -> "Report":
        path = folder / FILE
        try:
            stored = json.loads(path.read_bytes())
            is_known = stored["format_version"] <= FORMAT_VERSION
            report = TypeAdapter(Report).validate_python(stored) if is_known else None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is missing or damaged. Run the audit again; in a job, with --redo audit."
            ) from None
        if not report:
            raise InputError(f"{path} was written by a newer Refine. Upgrade to open it.")
        return migrate(report) if migrate and report.definitions is None else report


Migration = Callable[[Report], Report]
"""Gives a report of 0.1.0 the `definitions` and the `verdict` of its method."""
