"""Deciding an audit's gates, those on the figures of its RL stages included."""

import math
from collections.abc import Sequence

from refine_core.audit.gates import Gate, Outcome, apply_gates
from refine_core.audit.hacking.figures import CHANGE, StageAudit
from refine_core.audit.metrics.compute import Metrics
from refine_core.audit.metrics.worst_case import Range, WholeSet


def decide_gates(
    gates: Sequence[str], metrics: Metrics, whole: WholeSet, audits: Sequence[StageAudit]
) -> list[Outcome]:
    known, wider = {**metrics}, dict[str, Range]()
    names = [Gate.parse(text).metric for text in gates]
    for audit in audits:
        known |= audit.metrics
        if not audit.figures:  # They are all undefined, and for one reason.
            known |= {name: audit.flagged for name in names if name.startswith(f"{audit.stage}.")}
        skipped = math.ceil(whole.absent * audit.problems / len(whole.measured.samples))
        wider |= _with_missing(audit, skipped)
    return apply_gates(gates, known, lambda name: wider.get(name) or whole.range(name))


def _with_missing(audit: StageAudit, skipped: int) -> dict[str, Range]:
    """Each response without a value may move a figure as far as any one response can."""
    found = {}
    for name, paired in audit.figures.items():
        counts = [missing + skipped for missing in paired.missing]
        before, after = (
            count * (reach or math.inf) if count else 0
            for count, reach in zip(counts, paired.reach, strict=True)
        )
        for key, metric, count, slack in (
            (name, paired.end, counts[1], after),
            (name + CHANGE, paired.change, sum(counts), before + after),
        ):
            if count and metric.low is not None and metric.high is not None:
                cause = f"{count} responses are missing or have no value for it"
                whole = Range(metric.low - slack, metric.high + slack, cause)
                found[f"{audit.stage}.{key}"] = whole
    return found
