"""From an audit's measurements to its certificate."""

from typing import Literal

from refine_core.audit.abstaining.calibrator import Calibrator
from refine_core.audit.abstaining.certificate import Asking, Certificate
from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.audit.metrics.compute import Measurements
from refine_core.audit.stats import abstention, intervals


def certify(
    measured: Measurements,
    calibrator: Calibrator,
    familiarity: Familiarity,
    asking: Asking,
    precision: Literal["bf16", "fp32"],
    model_sha256: str | None,
) -> Certificate:
    metrics = measured.metrics()
    unfamiliar = metrics["unfamiliar_rate"]
    return Certificate(
        calibrator,
        familiarity,
        asking,
        measured.max_error,
        measured.threshold,
        coverage=metrics["safe_coverage"].value or 0.0,
        unfamiliar_rate=unfamiliar.value or 0.0,
        unfamiliar_bound=unfamiliar.high or 1.0,
        precision=precision,
        model_sha256=model_sha256,
        advice=_advice(measured) if measured.threshold is None else None,
    )


def _advice(measured: Measurements) -> str:
    """It goes on from "as"."""
    answers = measured.certified, measured.c, measured.problem, measured.max_error
    count, fixes = intervals.count_problems(measured.problem), []
    if needed := abstention.problems_needed(*answers):
        fixes.append(f"audit about {needed:,} problems or more (data.eval and data.max_eval)")
    if error := abstention.error_within_reach(*answers):
        fixes.append(f"allow an error of {error:g} (audit.max_error)")
    fixes.append("train a model that is right more often")
    return (
        f"its audit of {count:,} problems shows none to hold the error to {measured.max_error:g}. "
        f"To get one, {', or '.join(fixes)}."
    )
