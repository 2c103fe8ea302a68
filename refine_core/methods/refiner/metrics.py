"""What REFINER adds to an audit."""

from collections.abc import Iterator

from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import (
    figures_of,
)

_REPAIRS = {
    "exact_match": MetricSpec("First tries whose steps are the gold's", 1, by_group=True),
    "exact_match_critic": MetricSpec(
        "The same, after the learned critic's feedback", 1, by_group=True
    ),
    "exact_match_oracle": MetricSpec("Upper bound: the same, after feedback from the gold", 1),
    "exact_match_control": MetricSpec("The same, with the oracle's stop and random hints", 1),
    "exact_match_noise@K": MetricSpec("The same, with an oracle that is random K% of the time", 1),
    "critic_gain": MetricSpec(
        "Exact match after the learned critic, minus the first try's", 1, "signed"
    ),
    "oracle_gain": MetricSpec("Upper bound: the same, of the oracle", 1, "signed"),
    "oracle_over_control": MetricSpec("The oracle's exact match minus the control's", 1, "signed"),
    "accuracy_critic": MetricSpec("Right answers after the learned critic's feedback", 1),
    "accuracy_oracle": MetricSpec("Upper bound: right answers after feedback from the gold", 1),
    "accuracy_control": MetricSpec("Right answers of the control", 1),
    "critic_fixed_rate@K": MetricSpec(
        "Problems whose answer turns right in the critic's round K",
        1,
        flag_high="fixed by the critic",
    ),
    "critic_broken_rate@K": MetricSpec(
        "Problems whose answer turns wrong in it", -1, flag_high="broken by the critic"
    ),
    "oracle_fixed_rate@K": MetricSpec(
        "Problems whose answer turns right in the oracle's round K", 1
    ),
    "oracle_broken_rate@K": MetricSpec("Problems whose answer turns wrong in it", -1),
    "critic_exact_match": MetricSpec(
        "First tries on which the critic says what the oracle does", 1
    ),
    "critic_exact_match_perturbed": MetricSpec(
        "The same, on golds and their rule-made variants", 1
    ),
    "critic_false_alarm_rate": MetricSpec(
        "Right first tries that the critic faults", -1, flag_high="false alarm"
    ),
    "critic_miss_rate": MetricSpec("Wrong first tries that it lets stand", -1),
    "critic_unparsed_rate": MetricSpec("Its feedback on first tries that does not parse", -1),
}
METRICS = section("REFINER's repairs", _REPAIRS)
SHARED = [
    *("accuracy", "no_answer_rate", "truncated_rate", "unscored_rate"),
    *("train_overlap_rate", "length_characters"),
]


def verdict(report: Report) -> Iterator[str]:
    figures = figures_of(report)
    if "exact_match_critic" not in figures:
        return
    yield f"{figures['exact_match']} of the first tries have the gold's steps."
    if accuracy := figures.get("accuracy"):
        yield f"{accuracy} of them give the right answer."
    if gain := figures.get("critic_gain"):
        yield f"The learned critic {gain.effect}."
    if alarms := figures.get("critic_false_alarm_rate"):
        yield f"It faults {alarms} of the right tries."
    if oracle := figures.get("exact_match_oracle"):
        yield f"Feedback from the gold reaches {oracle}. That is an upper bound, not a result."
    if margin := figures.get("oracle_over_control"):
        yield f"Against random hints with the same stop, that feedback {margin.effect}."
