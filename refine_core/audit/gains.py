"""What each stage gained or broke: its model against an earlier one, on the same problems."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from refine_core.audit.compare import Comparison, Side, compare
from refine_core.audit.metrics import catalog
from refine_core.audit.report.schema import Gain, Report
from refine_core.audit.stats.intervals import differs_from_zero
from refine_core.errors import InputError
from refine_core.telemetry import life

logger = logging.getLogger(__name__)


def compare_stages(
    audits: Mapping[str, Side], pairs: Iterable[tuple[str, str]]
) -> list[tuple[Gain, Comparison]]:
    """Compare each pair of names, before and after.

    A difference is clear only if chance does not explain it among all that are made here. The
    accuracies are one family of tests, and all other metrics another.
    """
    done: dict[tuple[str, str], Comparison] = {}
    for before, after in dict.fromkeys(pairs):
        try:
            done[before, after] = _compared(audits[before], audits[after])
        except InputError as error:
            logger.warning(f"{after} (B) is not compared with {before} (A). {error}")
        life.mark()
    tested = [name for each in done.values() for name in _tested(each.report)]
    accuracies = tested.count("accuracy")

    def gain(before: str, after: str, found: Comparison) -> Gain:
        report, kinds = found.report, [change.kind for change in found.changes]
        samples = report.responses / report.problems
        clear = [
            name
            for name in _tested(report)
            if differs_from_zero(
                report.metrics[name],
                math.ceil(report.metrics[name].n / samples),
                tests=accuracies if name == "accuracy" else len(tested) - accuracies,
            )
        ]
        shared = {name: x for name, x in report.metrics.items() if x.value is not None}
        return Gain(before, after, shared, kinds.count("fixed"), kinds.count("broken"), clear)

    return [(gain(*pair, found), found) for pair, found in done.items()]


def _compared(before: Side, after: Side) -> Comparison:
    """No judge is asked, so its metrics are left out."""
    found = compare(before, after, gates=[], judge=None, max_judged=0)
    judged = catalog.READABILITY | catalog.WINS
    metrics = {name: x for name, x in found.report.metrics.items() if name not in judged}
    return replace(found, report=replace(found.report, metrics=metrics))


def _tested(report: Report) -> list[str]:
    return [n for n, x in report.metrics.items() if x.low is not None and n not in catalog.CHANGES]
