"""From scored responses to the report of their audit."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypeVar

from refine_core.audit.hacking.gating import decide_gates
from refine_core.audit.metrics import catalog, groups
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.compute import Measurements
from refine_core.audit.metrics.worst_case import WholeSet
from refine_core.audit.report.schema import Abstention, Report
from refine_core.audit.scored import Findings, Scored, why_unscored
from refine_core.audit.settings import Audit
from refine_core.data.layouts.responses import MODEL_COLUMN
from refine_core.grading.scorers import AUTO
from refine_core.user_code.functions import code_digest, shown

T = TypeVar("T")
_TRUNCATED_WARNING_SHARE = 0.1


def summarise(
    rows: Sequence[Scored],
    subject: str,
    settings: Audit,
    found: Findings,
    known: Catalog,
    shared: Collection[str],
) -> Report:
    """`shared` are the built-in metrics to report."""
    responses = [row.response for row in rows]
    column = groups.group_column(responses, settings.group_by)
    measured = Measurements(rows, settings.rules, settings.max_error, found.reasons, known)

    def kept(found: dict[str, T]) -> dict[str, T]:
        return {
            name: x
            for name, x in found.items()
            if (listed := catalog.listed_as(name)) in shared or listed not in catalog.ALL
        }

    metrics = kept(measured.metrics()) | found.metrics
    metrics = {name: metrics[name] for name in sorted(metrics, key=known.position)}
    scorers = Counter(row.grade.scorer for row in rows if row.grade.scorer)
    names = Counter(map(shown, scorers.elements()))
    whole = WholeSet(measured, found.skipped_rows)
    return Report(
        subject,
        metrics,
        responses=len(rows),
        problems=int(measured.problem.max()) + 1,
        rules=settings.rules,
        scorer=next(iter(names)) if len(names) == 1 else AUTO if names else None,
        scorers=dict(names),
        scorer_sha256=code_digest([*scorers], with_imports=True) or None,
        skipped_rows=found.skipped_rows,
        gates=decide_gates(settings.gates, metrics, whole, found.hacking),
        hacking=found.hacking,
        warnings=[*found.warnings, *why_unscored(rows), *_warnings(rows)],
        notes=[*found.notes, *_repeats(measured)],
        confusion=measured.confusion(),
        fields=measured.fields(),
        over_runs=kept(measured.over_runs()),
        reliability=measured.reliability(measured.p),
        calibrated_reliability=measured.reliability(measured.calibrated),
        abstention=Abstention(
            settings.max_error,
            measured.threshold,
            measured.risk_coverage(),
            "calibrated" if measured.is_calibrated else "stated",
        ),
        definitions=known.own,
        group_by=column,
        groups={
            n: kept(measured.metrics(part)) for n, part in groups.split(responses, column).items()
        },
    )


def _repeats(measured: Measurements) -> list[str]:
    ids = len({row.id for row in measured.rows})
    said = f"Questions repeat under other ids, so the {ids} ids count as {len(measured.samples)}."
    return [said] if ids > len(measured.samples) else []


def _warnings(rows: Sequence[Scored]) -> list[str]:
    found, problems = [], {row.id: row for row in rows}
    if seen := sum(bool(row.scores.get("train_overlap_rate")) for row in problems.values()):
        found.append(
            f"{seen} of the {len(problems)} questions are also in the training data, "
            "so the figures may flatter the model."
        )
    if len(models := {str(row.response.columns.get(MODEL_COLUMN)) for row in rows}) > 1:
        found.append(
            f"The overall figures, votes and gates pool {len(models)} models as samples of one. "
            "To audit one alone, name its column: --column response=NAME."
        )
    cut = sum(bool(row.response.truncated) for row in rows)
    if cut >= _TRUNCATED_WARNING_SHARE * len(rows):
        found.append(f"{cut} of {len(rows)} responses were cut off. Raise max_tokens.")
    return found
