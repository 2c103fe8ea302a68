"""The metrics that the runner itself knows: each stage's state and results."""

import time

from refine_core.audit.report.schema import Report
from refine_core.runs.record import StageRecord
from refine_core.telemetry.exporter import Exporter


def export_stage(exporter: Exporter, name: str, stage: StageRecord, for_good: bool = False) -> None:
    """`for_good` is whether it has just failed in a way that no restart mends."""
    exporter.record(name, "stage_running", stage.state == "running")
    exporter.record(name, "stage_done", stage.state == "done")
    exporter.record(name, "stage_failed", for_good)
    exporter.record(name, "restarts", max(0, stage.starts - 1))
    if stage.state == "running":
        exporter.record(name, "progress_timestamp_seconds", time.time())
    for key, value in stage.summary.items():
        if isinstance(value, int):
            exporter.record(name, "stage_result", value, key)


def export_audit(exporter: Exporter, stage: str, report: Report) -> None:
    exporter.record(stage, "gates_failed", sum(not gate.passed for gate in report.gates))
    exporter.record(stage, "audit_timestamp_seconds", time.time())
    for name, metric in report.metrics.items():
        for bound in ("value", "low", "high"):
            if (value := getattr(metric, bound)) is not None:
                exporter.record(stage, "audit", value, name, bound)
