"""What Crystal adds to an audit."""

from collections.abc import Iterator

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import (
    figures_of,
    on_answers,
    on_reasoning,
)

_KNOWLEDGE = {
    "accuracy_no_knowledge": MetricSpec(
        "Right answers when the model is given no knowledge", 1, by_group=True
    ),
    "knowledge_gain": MetricSpec("The accuracy with knowledge minus that without", 1, "signed"),
    "knowledge_fixed_rate": MetricSpec(
        "Answers that are right only with knowledge", 1, flag_high="fixed by knowledge"
    ),
    "knowledge_broken_rate": MetricSpec(
        "Answers that are right only without it", -1, flag_high="broken by knowledge"
    ),
    "self_feedback_reward": MetricSpec(
        "The statements' mean reward, in its default shape", 1, "signed"
    ),
    "seen_set_rate": MetricSpec("Responses from data sets whose name is in `data.train`"),
}
SUPPORT = {
    "support_rate": MetricSpec("Statements that the judge finds to support the answer", 1),
    "support_unparsed_rate": MetricSpec("Requests to which the judge gave no verdict", -1),
}
_SET_MEANS = {
    "mean_accuracy": MetricSpec(
        "The unweighted mean of the data sets' accuracies", 1, mean_of="accuracy"
    ),
    "mean_accuracy_seen": MetricSpec(
        "The same, of those whose name is in `data.train`",
        1,
        mean_of="accuracy",
        where=("seen_set_rate", 1),
    ),
    "mean_accuracy_unseen": MetricSpec(
        "The same, of the others", 1, mean_of="accuracy", where=("seen_set_rate", 0)
    ),
    "mean_accuracy_no_knowledge": MetricSpec(
        "The same, of all without knowledge", 1, mean_of="accuracy_no_knowledge"
    ),
}
METRICS = section("Crystal's knowledge", _KNOWLEDGE | _SET_MEANS | SUPPORT)
SHARED = [
    *("accuracy", "train_overlap_rate", "length_characters", catalog.PASS_AT_K, *catalog.VOTING),
    *(name for name in catalog.CONFIDENCE if name != "confidence_rate"),
]


def verdict(report: Report) -> Iterator[str]:
    figures = figures_of(report)
    yield from on_answers(report, figures)
    if gain := figures.get("knowledge_gain"):
        yield f"Its knowledge {gain.effect}."
    if support := figures.get("support_rate"):
        yield f"The judge finds that {support} of its statements support the answer."
    yield from on_reasoning(report, figures)
