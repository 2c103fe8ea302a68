"""Plots as coordinates, for the page to draw in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from refine_core.audit.report.curves import Curve
from refine_core.audit.report.schema import Abstention
from refine_core.audit.stats.calibration import Bin

LEFT, RIGHT, TOP, BOTTOM = 56, 346, 14, 224
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]

    @classmethod
    def over(cls, label: str, values: Sequence[float], least_step: float = 1e-6) -> "Axis":
        """With three to six round steps."""
        low, high = min(values), max(values)
        rough = max((high - low or abs(high) or 1) / 5, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return cls(
            label, [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
        )

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str
    radius: float = 4
    style: str = "main"


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    x: Axis
    y: Axis
    lines: list[tuple[str, Points]] = field(default_factory=list)
    """Each with its style."""
    dots: list[Dot] = field(default_factory=list)

    def across(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * self.x.share(value), 1)

    def down(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * self.y.share(value), 1)


def reliability(bins: Sequence[Bin], which: str = "stated") -> Plot:
    most = max(each.n for each in bins)
    return Plot(
        "Reliability" if which == "stated" else "Reliability after calibration",
        "Larger dots hold more responses. Below the diagonal, the model is overconfident.",
        Axis.over(f"{which} confidence", [0, 1]),
        Axis.over("accuracy", [0, 1]),
        [("guide", [(0, 0), (1, 1)])],
        [
            Dot(
                b.confidence,
                b.accuracy,
                f"confidence {b.confidence:.2f}, accuracy {b.accuracy:.2f}, n = {b.n}",
                round(3 + 8 * (b.n / most) ** 0.5, 1),
            )
            for b in bins
        ],
    )


def risk_coverage(found: Abstention) -> Plot:
    limit, safe = found.max_error, found.threshold
    marked = "" if safe is None else " The marked dot is guaranteed to stay under it."
    return Plot(
        "Risk and coverage",
        f"Each dot is a threshold of the {found.confidence} confidence, with its interval. The "
        f"dashed line is the chosen error.{marked}",
        Axis.over("share of answers kept", [0, 1]),
        Axis.over("error among them", [0, limit, *(point.high for point in found.curve)]),
        [
            ("guide", [(0, limit), (1, limit)]),
            ("main", [(point.coverage, point.risk) for point in found.curve]),
            *(("range", [(p.coverage, p.low), (p.coverage, p.high)]) for p in found.curve),
        ],
        [
            Dot(
                p.coverage,
                p.risk,
                f"confidence {p.threshold:g} or more: keeps {p.coverage:.2f}, error {p.risk:.2f}",
                *((6, "other") if p.threshold == safe else (4, "main")),
            )
            for p in found.curve
        ],
    )


def training(curve: Curve) -> Plot:
    points = [*curve.train, *curve.held_out]
    dots = [Dot(x, y, f"held out, step {x:g}: {y:.4g}", 3, "other") for x, y in curve.held_out]
    if len(curve.train) == 1:
        dots.append(Dot(*curve.train[0], f"training: {curve.train[0][1]:.4g}", 3))
    return Plot(
        f"{curve.stage}: {curve.name}",
        "The line is training, and the dots are held-out data." if curve.held_out else "",
        Axis.over("step", [0, *(step for step, _ in points)], least_step=1),
        Axis.over(curve.name, [value for _, value in points]),
        [("main", curve.train)],
        dots,
    )
