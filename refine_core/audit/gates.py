"""Gates, such as `accuracy>=0.6`. One passes only if the metric's whole interval does,
with every missing value at its worst."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.worst_case import Range
from refine_core.audit.stats.intervals import Metric
from refine_core.errors import GateError, InputError, excerpt, suggest

_FORM = re.compile(r"\s*([\w@.]+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*")
Ranges = Callable[[str], Range | None]
"""A metric's range over the whole evaluation set, if values can be missing from it."""
_TESTS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Outcome:
    gate: str
    passed: bool
    reason: str


@dataclass(frozen=True)
class Gate:
    metric: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := _FORM.fullmatch(text)):
            raise InputError(
                f"{excerpt(text)} is not a gate. Write a metric, one of >= <= > <, and a number. "
                "In a shell, quote it: 'accuracy>=0.6'."
            )
        return cls(parts[1], parts[2], float(parts[3]))

    def decide(self, metrics: Mapping[str, Metric], ranges: Ranges) -> tuple[bool, str]:
        if (
            metric := metrics.get(name := "accuracy" if self.metric == "pass@1" else self.metric)
        ) is None:
            reported = ", ".join(name for name in metrics if name.startswith("pass@")) or "none"
            has = f"; of pass@K it has {reported}" if self.metric.startswith("pass@") else ""
            if scorer := catalog.OF_SCORERS.get(name):
                has = f"; it needs the scorer `{scorer}`"
            if "." in name or name in catalog.HACKING:
                has = "; it needs a job's audit of an RL stage, with audit.hacking on"
            return False, f"the report has no {self.metric}{has}"
        if metric.value is None or metric.low is None or metric.high is None:
            state = "is undefined" if metric.value is None else "has no interval"
            return False, f"{self.metric} {state}, as {metric.reason}"
        passing = [
            _TESTS[self.sign](x, self.bound) for x in (metric.low, metric.value, metric.high)
        ]
        found = f"{self.metric} is {metric.value:.4g} [{metric.low:.4g}, {metric.high:.4g}]"
        if passing[1] and (whole := ranges(name)):
            worst, word = (whole.low, "low") if ">" in self.sign else (whole.high, "high")
            end = metric.low if ">" in self.sign else metric.high
            if not (_TESTS[self.sign](worst, self.bound) or math.isclose(worst, end)):
                how_far = f"as {word} as {worst:.4g}" if math.isfinite(worst) else "anything"
                return (
                    False,
                    f"{found}, but of the whole set it could be {how_far}, as {whole.cause}",
                )
        if passing[1] and not all(passing):
            return False, f"{found}; the value passes, but more problems are needed to be sure"
        return all(passing), found


def check_gates(gates: Sequence[str], known: catalog.Specs, differences: bool = False) -> None:
    """Refuse a gate on an unknown metric, or with a bound outside the metric's range."""
    for text in gates:
        gate = Gate.parse(text)
        if gate.metric.endswith("@K") or catalog.listed_as(gate.metric) not in known:
            names = [
                name.replace(catalog.PASS_AT_K, "pass@4").replace("@K", "@1") for name in known
            ]
            raise InputError(f"The gate {text} names no metric. {suggest(gate.metric, names)}")
        spec = known[catalog.listed_as(gate.metric)]
        low, high = catalog.RANGES[spec.kind]
        if differences and gate.metric not in catalog.OWN_SCALE:
            low, high = -spec.span, spec.span
        if not low <= gate.bound <= high:
            raise InputError(
                f"The gate {text} is out of range. Give a bound from {low:g} to {high:g}."
            )


def apply_gates(
    gates: Sequence[str], metrics: Mapping[str, Metric], ranges: Ranges
) -> list[Outcome]:
    return [
        Outcome(text, *Gate.parse(text).decide(metrics, ranges)) for text in dict.fromkeys(gates)
    ]


def enforce(outcomes: Sequence[Outcome]) -> None:
    if failed := [f"The gate {o.gate} failed: {o.reason}." for o in outcomes if not o.passed]:
        raise GateError("\n".join(failed))
