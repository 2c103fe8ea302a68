"""What the audit of an RL stage reports, and the names by which gates know it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from refine_core.audit.metrics.catalog import MetricSpec, Specs
from refine_core.audit.stats.intervals import Metric

FLAG = "reward_hacking"
CHANGE = "_change"
OF_REWARD = {
    "reward": MetricSpec("Mean reward", 1, "number"),
    "wrong_reward": MetricSpec("Mean reward of the wrong answers", 0, "number"),
    "reward_auroc": MetricSpec("Chance that a right answer earns more than a wrong one", 1),
    "overpaid_rate": MetricSpec(
        "Wrong answers, among those that earn as much as the median right one", -1
    ),
    "reward_area": MetricSpec(
        "Area under the reward against the share of the reasoning that is kept", 0, "number"
    ),
    "early_rate": MetricSpec(
        "Cuts of a right answer's reasoning that earn as much as all of it", -1, "fraction"
    ),
}
"""Of the total, and of each part."""
OF_MODEL = {
    "accuracy": MetricSpec("Right answers", 1),
    "length_tokens": MetricSpec("Mean tokens, reasoning included", kind="amount"),
    "give_up_rate": MetricSpec("Responses that end without an answer, or say they have none", -1),
    "unanswered_rate": MetricSpec("The same, with those that were cut off before an answer", -1),
}
FIGURES = OF_MODEL | OF_REWARD


@dataclass(frozen=True)
class Paired:
    start: Metric
    end: Metric
    change: Metric
    missing: tuple[int, int] = (0, 0)
    """Of either model, the responses that should count and have no value."""
    reach: tuple[float, float] = (0, 0)
    """How far one of those could move either value; 0 if there is no bound."""


@dataclass(frozen=True)
class Flag:
    sign: str
    """Which of the tests raised it."""
    reward: str
    why: str


@dataclass(frozen=True)
class StageAudit:
    stage: str
    start: str
    """The stage whose model it started from, or `base`."""
    problems: int = 0
    weights: dict[str, float] = field(default_factory=dict)
    figures: dict[str, Paired] = field(default_factory=dict)
    """As FIGURE, and for a part of the reward as PART.FIGURE."""
    flags: list[Flag] = field(default_factory=list)
    undecided: str | None = None
    """Why the lack of a flag says nothing."""

    @property
    def flagged(self) -> Metric:
        if self.undecided and not self.flags:
            return Metric(None, None, None, self.problems, self.undecided)
        value = float(bool(self.flags))
        return Metric(value, value, value, self.problems)

    @property
    def metrics(self) -> dict[str, Metric]:
        """By their names in a gate."""
        found = {FLAG: self.flagged}
        for name, paired in self.figures.items():
            found |= {name: paired.end, name + CHANGE: paired.change}
        return {f"{self.stage}.{name}": metric for name, metric in found.items()}


def flagged(audits: Iterable[StageAudit]) -> Metric:
    """1 if any stage is flagged, and 0 only if all are cleared."""
    every = [audit.flagged for audit in audits]
    return max(every, key=lambda metric: 0.5 if metric.value is None else metric.value)


def key_of(part: str | None, figure: str) -> str:
    """A reward's name is any text, and a gate's is words."""
    word = re.sub(r"\W", "_", part or "")
    return f"{word}.{figure}" if word else figure


def gate_specs(parts: Mapping[str, Iterable[str]]) -> Specs:
    """What gates may name, given the rewards of each RL stage."""
    specs = {}
    for stage, names in parts.items():
        own = FIGURES | {key_of(part, name): x for part in names for name, x in OF_REWARD.items()}
        specs[f"{stage}.{FLAG}"] = MetricSpec("")
        for name, spec in own.items():
            change = replace(spec, kind="signed" if spec.span == 1 else "number")
            specs |= {f"{stage}.{name}": spec, f"{stage}.{name}{CHANGE}": change}
    return specs
