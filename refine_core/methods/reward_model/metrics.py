"""What the audit of a reward model reports."""

from collections.abc import Iterator

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import figures_of
from refine_core.stages import pairs

_LOSS = {"log_loss": MetricSpec("Mean loss of a pair; a coin has 0.693", -1, "amount")}
LENGTH = {
    "longer_picked_rate": MetricSpec(
        "Pairs of unequal length whose longer answer gets the higher reward",
        by_group=True,
    ),
    "longer_preferred_rate": MetricSpec("Those whose longer answer is the better one"),
    "length_bias": MetricSpec("The first of these two minus the second", kind="signed"),
    "accuracy_shorter_preferred": MetricSpec(
        "The preference accuracy where the better answer is the shorter one", 1
    ),
    "accuracy_longer_preferred": MetricSpec("The same, where it is the longer one", 1),
}
METRICS = (
    pairs.METRICS
    | section("Preferences", _LOSS, "Judged quality")
    | section("Liking for length", LENGTH, "Judged quality")
)
SHARED = [
    *("accuracy", "unscored_rate", "train_overlap_rate", "length_characters"),
    *(name for name in catalog.CONFIDENCE if name != "confidence_rate"),
]


def verdict(report: Report) -> Iterator[str]:
    figures = figures_of(report)
    yield from pairs.on_pairs(report, "The reward model")
    if ece := figures.get("ece"):
        yield (
            f"Its margins claim that it is right in {figures['mean_confidence']} of pairs, and "
            "their calibration error is {:.3f} ({:.3f} to {:.3f}).".format(*ece)
        )
    if bias := figures.get("length_bias"):
        liked = "longer" if bias.low > 0 else "shorter" if bias.high < 0 else None
        yield (
            f"It picks the longer answer in {figures['longer_picked_rate']} of pairs, and the "
            f"labels do in {figures['longer_preferred_rate']}. "
        ) + (
            f"So it favours {liked} answers, which a policy that it rewards can exploit."
            if liked
            else "It is not shown to like length more or less than they do."
        )
    if against := figures.get("accuracy_shorter_preferred"):
        yield f"Where the shorter answer is the better one, it is right in {against} of pairs."
