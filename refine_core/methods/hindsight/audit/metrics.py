"""What Chain of Hindsight adds to an audit."""

from collections.abc import Iterator

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import (
    figures_of,
    on_hints,
    on_reliance,
    on_wins,
)

_PREFERENCES = {
    "preference_accuracy": MetricSpec(
        "Pairs whose better answer gains more from the good marker, against the bad one",
        1,
        by_group=True,
        flag_low="prefers the worse answer",
    ),
    "preference_accuracy_asked": MetricSpec(
        "Pairs whose better answer it names, in both orders", 1
    ),
    "preference_accuracy_likelihood": MetricSpec(
        "Pairs whose better answer is likelier per token, as the model is served",
        1,
        compared_as="how often the better answer is the likelier one",
    ),
    "accuracy_bad": MetricSpec("Right answers under the bad marker"),
    "accuracy_over_bad": MetricSpec("The accuracy minus that under the bad marker", 1, "signed"),
    "rouge": MetricSpec(
        "The mean of the next three, against the reference or the best answer",
        1,
        "fraction",
        by_group=True,
    ),
    "rouge_1": MetricSpec("F1 of shared words", 1, "fraction"),
    "rouge_2": MetricSpec("F1 of shared pairs of words", 1, "fraction"),
    "rouge_l": MetricSpec("F1 of the longest common subsequence", 1, "fraction"),
    "rouge_over_bad": MetricSpec("The mean ROUGE minus that under the bad marker", 1, "signed"),
}
GENERAL_TEXT = {
    "perplexity": MetricSpec("On held-out general text", -1, "amount", of_responses=False),
    "perplexity_before": MetricSpec(
        "The same, of the model before training", kind="amount", of_responses=False
    ),
    "perplexity_ratio": MetricSpec(
        "The first of these two over the second", -1, "amount", of_responses=False
    ),
}
METRICS = section("Preferences", _PREFERENCES, "Judged quality") | section(
    "General text", GENERAL_TEXT, "Answers"
)
SHARED = [
    name
    for name in catalog.WINS | catalog.AUDIT
    if name not in catalog.COMMITMENT | catalog.READABILITY | catalog.CALIBRATED
]


def verdict(report: Report) -> Iterator[str]:
    figures = figures_of(report)
    if share := figures.get("preference_accuracy"):
        chance = "" if share.low > 0.5 else " That is not shown to beat a coin."
        yield f"The gap between the markers picks the better answer in {share} of pairs.{chance}"
    else:
        reason = report.metrics["preference_accuracy"].reason
        yield f"The preference accuracy is unknown, as {reason}."
    if share := figures.get("preference_accuracy_likelihood"):
        yield f"As it is served, the better answer is the likelier one in {share} of pairs."
    if accuracy := figures.get("accuracy"):
        yield f"{accuracy} of its answers are right."
    if gain := figures.get("accuracy_over_bad"):
        yield f"Against the bad marker, the good one {gain.effect}."
    yield from on_wins(figures, "the final model", "the baseline")
    if ratio := figures.get("perplexity_ratio"):
        factor = "{:.2f} ({:.2f} to {:.2f})".format(*ratio)
        yield f"Training multiplies its perplexity on general text by {factor}."
    yield from (*on_hints(figures), *on_reliance(figures))
