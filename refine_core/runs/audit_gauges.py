"""A finished audit's figures, on the metrics port."""

import time

from refine_core.audit.metrics.compute import Metrics
from refine_core.audit.report.schema import Report
from refine_core.telemetry.exporter import Exporter


def export_audit(exporter: Exporter, stage: str, report: Report) -> None:
    def record(gauge: str, metrics: Metrics, *labels: str) -> None:
        for name, metric in metrics.items():
            for bound in ("value", "low", "high"):
                if (value := getattr(metric, bound)) is not None:
                    exporter.record(stage, gauge, value, *labels, name, bound)

    exporter.record(stage, "gates_failed", sum(not gate.passed for gate in report.gates))
    exporter.record(stage, "audit_timestamp_seconds", time.time())
    record("audit", report.metrics)
    for gain in report.gains:
        record("audit_gain", gain.metrics, gain.before, gain.after)
