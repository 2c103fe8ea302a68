"""The files of an audit, of a comparison and of a judge's check. report.json comes last."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from refine_core.audit.compare import RUN_FILE, Comparison, Side, remeasured
from refine_core.audit.gains import compare_stages
from refine_core.audit.hacking.gating import decide_gates
from refine_core.audit.metrics.worst_case import WholeSet
from refine_core.audit.report import schema
from refine_core.audit.report.page import listing
from refine_core.audit.report.page.render import PAGE, write_page
from refine_core.audit.report.responses_file import RESPONSES, read_rows, write_rows
from refine_core.audit.report.schema import Gain, Kind, Migration, Report, StageVerdict
from refine_core.audit.report.verdict import verdict_of
from refine_core.audit.run import ModelAudit
from refine_core.errors import InputError
from refine_core.storage.files import remove, write_jsonl
from refine_core.storage.workspace import Workspace

EVIDENCE, CHANGES, PAIRS = "evidence.jsonl", "changes.jsonl", "pairs.jsonl"
_ROWS = {"audit": RESPONSES, "comparison": CHANGES, "judge": PAIRS}


def open_output(location: str | Path, kind: Kind, inputs: Iterable[str | None] = ()) -> Workspace:
    """A report may replace an earlier one of its kind, but no other file, and no part of a run."""
    workspace = Workspace.for_output(location)
    store, names = workspace.store, (_ROWS[kind], EVIDENCE, PAGE, schema.FILE)
    written = {Path(store.uri(name)).resolve() for name in names}
    for source in filter(None, inputs):
        if Path(source).expanduser().resolve() in written:
            raise InputError(
                f"The report would overwrite its input, {source}. Pick another --output."
            )
    parent, _, last = store.uri().rstrip("/").rpartition("/")
    is_stage = (
        last == "audit"
        and not parent.endswith(":/")
        and Workspace.at(parent or "/").store.list(RUN_FILE)
    )
    if is_stage or store.list(RUN_FILE):
        raise InputError(f"{location} belongs to a run. Pick another --output.")
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(store.read(schema.FILE) or b"")["kind"] == kind:
            return workspace
    if taken := [name for name in names if store.list(name)]:
        raise InputError(
            f"{store.uri(taken[0])} is there already, and is no part of an earlier {kind} report. "
            "Move it, or pick another --output."
        )
    return workspace


def write_audit(folder: Path, report: Report, audited: ModelAudit) -> list[Path]:
    write_rows(folder, audited.rows, report)
    shown = listing.of_responses(audited.rows, report.group_by, report.catalog)
    return [folder / RESPONSES, *_finish(folder, report, shown, audited.found.evidence)]


def write_comparison(folder: Path, done: Comparison) -> list[Path]:
    lines = (
        {"id": c.b[0].response.id, "question": c.b[0].response.question, "change": c.kind}
        | dict(zip(("accuracy_a", "accuracy_b"), c.shares or (), strict=True))
        for c in done.changes
    )
    write_jsonl(folder / CHANGES, lines)
    shown = listing.of_changes(done.changes)
    return [folder / CHANGES, *_finish(folder, done.report, shown, done.found.evidence)]


def write_gains(
    folder: Path, audits: Mapping[str, Side], pairs: Iterable[tuple[str, str]]
) -> list[Gain]:
    """Compare each pair of models, before and after, into a folder within the audit's."""
    found = compare_stages(audits, pairs)
    for gain, comparison in found:
        write_comparison(folder / gain.folder, comparison)
    return [gain for gain, _ in found]


def read_verdict(workspace: Workspace, stage: str) -> StageVerdict:
    """Of a finished stage that is an audit."""
    report = Report.read(workspace.pull(f"{stage}/{schema.FILE}").parent)
    said = verdict_of(replace(report, gates=[]))
    return StageVerdict(stage, [said.headline, *said.points], report.gates, report.warnings)


def write_judge_check(folder: Path, report: Report, pairs: Sequence[dict[str, Any]]) -> list[Path]:
    write_jsonl(folder / PAIRS, pairs)
    return [folder / PAIRS, *_finish(folder, report, listing.of_pairs(pairs), [])]


def store(workspace: Workspace, paths: Sequence[Path]) -> None:
    """Upload the files one by one, so that a stored report has all that goes with it."""
    if workspace.is_remote and workspace.folder / EVIDENCE not in paths:
        workspace.store.delete(EVIDENCE)
    for path in paths:
        workspace.push([path])


def update_gates(
    workspace: Workspace, stage: str, gates: Sequence[str], migrate: Migration
) -> Report:
    """Decide a finished audit's gates anew. If they, or those of a stage's own audit, have changed,
    so does its report."""
    folder = workspace.pull(stage)
    report = Report.read(folder, migrate)
    earlier = [read_verdict(workspace, each.stage) for each in report.stage_audits]
    if not (gates or report.gates) and earlier == report.stage_audits:
        return report
    rows = read_rows(folder, report.catalog)
    whole = WholeSet(remeasured(report, rows), report.skipped_rows)
    outcomes = decide_gates(gates, report.metrics, whole, report.hacking)
    if (outcomes, earlier) != (report.gates, report.stage_audits):
        report = replace(report, gates=outcomes, stage_audits=earlier)
        write_page(folder, report, listing.of_responses(rows, report.group_by, report.catalog))
        report.write(folder)
        workspace.check_owner()
        for name in (PAGE, schema.FILE):
            workspace.push([folder / name])
    return report


def _finish(
    folder: Path, report: Report, shown: listing.Listing, evidence: Sequence[Mapping[str, Any]]
) -> list[Path]:
    if evidence:
        write_jsonl(folder / EVIDENCE, evidence)
    else:
        remove(folder / EVIDENCE)
    write_page(folder, report, shown)
    report.write(folder)
    return [folder / name for name in (*([EVIDENCE] if evidence else []), PAGE, schema.FILE)]
