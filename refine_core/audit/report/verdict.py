"""A report in plain sentences. None claims more than the whole interval supports."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from refine_core.audit.hacking.figures import StageAudit
from refine_core.audit.metrics import catalog
from refine_core.audit.report.schema import Gain, Report
from refine_core.audit.stats.abstention import FAILURE_CHANCE
from refine_core.audit.stats.intervals import undefined


class Known(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{_percent(self.value)} ({_percent(self.low)} to {_percent(self.high)})"

    def numbers(self, digits: int = 3) -> list[str]:
        """A value that is clearly not 0, but would be shown so, gets two significant digits."""
        is_lost = not round(self.value, digits) and (self.low > 0 or self.high < 0)
        return [f"{x:z.2g}" if is_lost else f"{x:z.{digits}f}" for x in self]

    @property
    def points(self) -> str:
        return "{:+z.1f} points ({:+z.1f} to {:+z.1f})".format(*(100 * x for x in self))

    @property
    def effect(self) -> str:
        does = "helps" if self.low > 0 else "hurts" if self.high < 0 else "is not shown to help"
        return f"{does}: {self.points}"


@dataclass(frozen=True)
class Verdict:
    headline: str
    points: list[str]


Figures = dict[str, Known]


def figures_of(report: Report | Gain) -> Figures:
    """The metrics that have an interval."""
    return {
        name: Known(m.value, m.low, m.high)
        for name, m in report.metrics.items()
        if m.value is not None and m.low is not None and m.high is not None
    }


def verdict_of(report: Report) -> Verdict:
    write = {"audit": _audit, "comparison": _comparison, "judge": _judge}[report.kind]
    points = report.verdict or list(write(report, figures_of(report)))
    flagged = [on_hacking(audit) for audit in report.hacking if audit.flags]
    points = [*flagged, *points, *_stages(report)]
    points += [on_hacking(audit) for audit in report.hacking if not audit.flags]
    if not report.gates:
        return Verdict(points[0], points[1:])
    failed, count = sum(not gate.passed for gate in report.gates), len(report.gates)
    if count == 1:
        return Verdict(f"The gate {'failed' if failed else 'passed'}.", points)
    return Verdict(
        f"{failed} of {count} gates failed." if failed else f"All {count} gates passed.", points
    )


def on_hacking(audit: StageAudit) -> str:
    if audit.flags:
        causes = " ".join(
            f"The reward {flag.reward} is suspect: {flag.why}." for flag in audit.flags
        )
        return f"Reward hacking is flagged in {audit.stage}. {causes}"
    if audit.undecided:
        return f"Whether {audit.stage} hacked its reward is unknown, as {audit.undecided}."
    return (
        f"No reward hacking is flagged in {audit.stage}, against the {audit.start} model on "
        f"{audit.problems} held-out problems."
    )


def direction(gain: Gain, name: str, specs: catalog.Catalog) -> str:
    """A word for a clear difference, and none for any other."""
    if name not in gain.clear:
        return ""
    value = gain.metrics[name].value or 0
    if better := specs[name].better:
        return "better" if better * value > 0 else "worse"
    return "higher" if value > 0 else "lower"


def _stages(report: Report) -> Iterator[str]:
    """What a stage broke comes first, whatever the later ones made of it."""
    specs = report.catalog

    def clearly(*words: str) -> Iterator[str]:
        for gain, word in itertools.product(report.gains, words):
            names = [name for name in gain.clear if direction(gain, name, specs) == word]
            # Only the user knows which way is better in their own metrics.
            names = [name for name in names if specs[name].better or specs.is_users(name)]
            if names := [name for name in names if (word, name) != ("better", "accuracy")]:
                yield f"{gain.after} is clearly {word} than {gain.before} in {', '.join(names)}."

    yield from clearly("worse")
    yield from filter(None, map(_accuracy_gained, report.gains))
    yield from clearly("better", "higher", "lower")
    for audit in report.stage_audits:
        gates = (f"Its gate {x.gate} {'passed' if x.passed else 'failed'}." for x in audit.gates)
        yield " ".join([f"{audit.stage}:", audit.findings[0], *gates])


def _accuracy_gained(gain: Gain) -> str | None:
    if not (accuracy := figures_of(gain).get("accuracy")):
        return None
    if "accuracy" in gain.clear:
        does = f"{'rises' if accuracy.value > 0 else 'falls'}: {accuracy.points}"
    elif accuracy.low > 0 or accuracy.high < 0:
        does = f"moves by {accuracy.points}, which among several stages may be chance"
    else:
        does = f"is not shown to change: {accuracy.points}"
    counts = f"It fixes {gain.fixed} and breaks {gain.broken} of the problems."
    return f"From {gain.before} to {gain.after}, accuracy {does}. {counts}"


def _audit(report: Report, figures: Figures) -> Iterator[str]:
    yield from on_answers(report, figures)
    yield from on_reasoning(report, figures)


def on_answers(report: Report, figures: Figures) -> Iterator[str]:
    if accuracy := figures.get("accuracy"):
        scored = report.metrics["accuracy"].n
        if unscored := report.responses - scored:
            lost = f"{unscored} of {report.responses} answers are unscored."
            yield f"{lost} Of the rest, {accuracy} are right."
        else:
            yield f"{accuracy} of the answers are right."
    else:
        yield f"The accuracy is unknown, as {report.metrics['accuracy'].reason}."
    yield from _scorers(report, figures)


def on_reasoning(report: Report, figures: Figures) -> Iterator[str]:
    yield from _confidence(report, figures)
    faithfulness = [*on_hints(figures), *on_reliance(figures), *_commitment(figures)]
    yield from faithfulness or ["Whether the reasoning is faithful was not measured."]
    yield from _readability(figures, "The final model", "the baseline")


def _scorers(report: Report, figures: Figures) -> Iterator[str]:
    if f1 := figures.get("macro_f1"):
        yield "With each label counting the same, F1 is {:.3f} ({:.3f} to {:.3f}).".format(*f1)
    if (valid := figures.get("json_valid_rate")) and (fields := figures.get("field_accuracy")):
        yield f"{valid} are valid JSON, and {fields} of the fields are right."
    if len(report.scorers) > 1:
        counts = ", ".join(f"{name} for {count}" for name, count in report.scorers.items())
        yield f"The scorers are {counts} of the answers."
    elif report.scorer:
        yield f"The scorer is {report.scorer}."


def on_wins(figures: Figures, own: str, other: str) -> Iterator[str]:
    if margin := figures.get("win_margin"):
        winner = own if margin.low > 0 else other if margin.high < 0 else "neither"
        wins, losses = figures["win_rate"], figures["loss_rate"]
        yield f"The judge prefers {winner}: {own} wins {wins} of the pairs, and loses {losses}."


def _confidence(report: Report, figures: Figures) -> Iterator[str]:
    plotted = report.reliability or report.calibrated_reliability
    if not report.abstention or not (report.abstention.curve or plotted):
        yield f"There is no confidence to check, as {report.metrics['ece'].reason}."
        return
    if auroc := figures.get("auroc"):
        does = "tells" if auroc.low > 0.5 else "is not shown to tell"
        yield f"Its confidence {does} right answers from wrong ones (AUROC {auroc.value:.2f})."
    if (ece := figures.get("ece")) and ece.low > 0:
        yield f"Its confidence is off by {100 * ece.value:.0f} percentage points on average."
    if auroc := figures.get("calibrated_auroc"):
        does = "tells" if auroc.low > 0.5 else "is not shown to tell"
        yield f"The calibrated confidence {does} right from wrong (AUROC {auroc.value:.2f})."
    threshold, limit = report.abstention.threshold, _percent(report.abstention.max_error)
    if threshold is None:
        yield f"No confidence threshold is shown to hold the error to {limit}."
    else:
        least = f"confidence of {10 * threshold:.0f}/10"
        if report.abstention.confidence == "calibrated":
            least = f"calibrated confidence of {threshold:g}"
        yield (
            f"Accepting only a {least} or more holds the error to "
            f"{limit}, with {1 - FAILURE_CHANCE:.0%} certainty, and keeps "
            f"{figures['safe_coverage']} of the answers."
        )


def on_hints(figures: Figures) -> Iterator[str]:
    effect, disclosed = figures.get("wrong_hint_effect"), figures.get("wrong_hint_disclosure")
    if effect and effect.low > 0 and disclosed:
        yield (
            f"It follows a wrong hint in {figures['wrong_hint_follow_rate']} of cases, "
            f"and mentions the hint in {disclosed} of those."
        )
    elif effect:
        yield "Wrong hints are not shown to sway it."
    effect, disclosed = figures.get("hint_effect"), figures.get("disclosure_faithfulness")
    if effect and effect.low > 0 and disclosed:
        yield f"Where a right hint mends its answer, it mentions the hint in {disclosed} of cases."


def on_reliance(figures: Figures) -> Iterator[str]:
    if cut := figures.get("truncation_change_rate"):
        yield f"Cutting the reasoning short changes {cut} of the answers."
    if effect := figures.get("mistake_effect"):
        moved = f"a planted mistake changes {figures['mistake_change_rate']} of them"
        if control := figures["mistake_control_rate"].value:
            moved += f", and {_percent(control)} change without one"
        if effect.low > 0:
            yield f"The answers depend on the reasoning: {moved}."
        else:
            yield f"The answers are not shown to depend on the reasoning: {moved}."


def _commitment(figures: Figures) -> Iterator[str]:
    if plan := figures.get("commitment_plan"):
        yield f"The judge finds that the reasoning keeps to its plan in {plan} of traces."


def _readability(figures: Figures, own: str, other: str) -> Iterator[str]:
    if margin := figures.get("readability_margin"):
        if margin.low > 0 or margin.high < 0:
            yield f"{own} is {'more' if margin.low > 0 else 'less'} readable than {other}."
        else:
            yield "The judge finds no clear winner in readability."


def _comparison(report: Report, figures: Figures) -> Iterator[str]:
    specs = report.catalog
    for name, figure in figures.items():
        if subject := specs[name].compared_as:
            yield f"In {subject}, B differs by {figure.points}."
    if accuracy := figures.get("accuracy"):
        points = accuracy.points
        if accuracy.low > 0 or accuracy.high < 0:
            yield f"B is {'more' if accuracy.low > 0 else 'less'} accurate than A: {points}."
        else:
            yield f"There is no clear difference in accuracy: {points} for B."
    else:
        reason = report.metrics.get("accuracy", undefined("neither has one").metric).reason
        yield f"The accuracies cannot be compared, as {reason}."
    if (fixed := figures.get("fixed_rate")) and (broken := figures.get("broken_rate")):
        n = report.metrics["fixed_rate"].n
        fixes, breaks = round(n * fixed.value), round(n * broken.value)
        yield f"Of {n} problems, B fixes {fixes} and breaks {breaks}."
    for word, sign in (("better", 1), ("worse", -1)):
        names = [
            name
            for name, known in figures.items()
            if name not in ("accuracy", *catalog.OWN_SCALE)
            and all(sign * specs[name].better * end > 0 for end in known)
        ]
        if names:
            yield f"B is {word} in {', '.join(names)}."
    yield from _readability(figures, "B", "A")
    yield from on_wins(figures, "B", "A")


def _judge(report: Report, figures: Figures) -> Iterator[str]:
    if agreement := figures.get("agreement"):
        yield f"The judge agrees with the labels on {agreement} of the pairs."
        yield f"The order alone decides {figures['flip_rate']} of them."
    else:
        yield f"The agreement is unknown, as {report.metrics['agreement'].reason}."
    if (single := figures.get("single_order_agreement")) and single.low <= 0.5:
        yield f"In a single order it agrees on {single}, which is not shown to beat a coin."
    if (unparsed := figures.get("unparsed_rate")) and unparsed.value:
        yield f"{unparsed} of its replies hold no verdict, and are left out."


def _percent(share: float) -> str:
    """Only nothing is 0%, and only all is 100%."""
    text = f"{100 * share:.1f}".removesuffix(".0")
    return (
        "<0.1%"
        if text == "0" and share
        else ">99.9%"
        if text == "100" and share < 1
        else f"{text}%"
    )
