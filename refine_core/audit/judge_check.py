"""Checking a judge against pairs of answers whose better one is known."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from refine_core.audit.gates import apply_gates
from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.compute import array, estimate, numbered
from refine_core.audit.metrics.judged import NO_VERDICT
from refine_core.audit.metrics.worst_case import Range, extremes_of
from refine_core.audit.report.schema import Report
from refine_core.audit.stats.intervals import weights
from refine_core.data.records import Preference
from refine_core.judges.judge import Judge
from refine_core.judges.pairs import Judged, judge_pairs
from refine_core.judges.prompts import Criterion
from refine_core.judges.verdicts import TIE, pair_verdict

Line = dict[str, Any]
_WINNERS = {1: "first", 0: "tie", -1: "second"}
_REASONS = {
    **dict.fromkeys(("agreement", "flip_rate", "tie_rate"), "no pair has a verdict in both orders"),
    "first_pick_rate": "no reply of the judge picks a winner",
}


def check_judge(
    judge: Judge,
    criterion: Criterion,
    rows: Sequence[Preference],
    gates: Sequence[str],
    skipped: int = 0,
) -> tuple[Report, list[Line]]:
    """Return the report, and a line for each pair. Pairs with one prompt count as one problem."""
    pairs = [(row, *answers) for row in rows for answers in combinations(row.answers, 2)]
    verdicts = judge_pairs(judge, criterion, [(row.prompt, a.text, b.text) for row, a, b in pairs])
    seen: list[tuple[str, float | None, str]] = []
    lines = []
    for (row, a, b), judged in zip(pairs, verdicts, strict=True):
        label = _sign(b.rank - a.rank)
        scores = _scores(judged, label)
        seen += [(name, value, str(row.prompt)) for name, value in scores]
        winner = judged.pair and _WINNERS[_sign(judged.pair.lead)]
        lines.append(
            {"id": row.id, "prompt": row.prompt, "first": a.text, "second": b.text}
            | {"label": _WINNERS[label], "winner": winner, "agrees": dict(scores).get("agreement")}
            | {"replies": [reply.refusal or reply.whole for reply in judged.replies]}
        )
    metrics, ranges = {}, {}
    for name in catalog.JUDGE_CHECK:
        own = [(value, prompt) for metric, value, prompt in seen if metric == name]
        values, problems = array(v for v, _ in own), numbered(prompt for _, prompt in own)
        reason = _REASONS.get(name, NO_VERDICT)
        metrics[name] = estimate(name, values, problems, reason, weights(problems)).metric
        if own:
            whole = extremes_of(name, values, np.isnan(values), problems, skipped)
            ranges[name] = Range.of(whole, skipped)
    report = Report(
        f"{judge.settings.model} as a judge of {criterion}",
        metrics,
        kind="judge",
        responses=len(pairs),
        problems=len({str(row.prompt) for row in rows}),
        skipped_rows=skipped,
        judge=judge.settings.model,
        gates=apply_gates(gates, metrics, ranges.get),
    )
    return report, lines


def _scores(judged: Judged, label: int) -> list[tuple[str, float | None]]:
    """`label` is 1 if the first answer is the better, -1 if the second is, and 0 for a tie."""
    scores: list[tuple[str, float | None]] = [("refused_rate", judged.refused)]
    for reply, expected in zip(judged.replies, (label, -label), strict=True):
        verdict = None if judged.refused else pair_verdict(reply)
        scores.append(("unparsed_rate", None if judged.refused else verdict is None))
        scores.append(("single_order_agreement", verdict and _sign(TIE - verdict) == expected))
        if verdict != TIE:
            scores.append(("first_pick_rate", verdict and verdict < TIE))
    if not (pair := judged.pair):
        return scores + [(name, None) for name in ("agreement", "flip_rate", "tie_rate")]
    # A flip is no judgment of a tie, so it never agrees.
    scores.append(("agreement", not pair.flipped and _sign(pair.lead) == label))
    return [*scores, ("flip_rate", pair.flipped), ("tie_rate", pair.lead == 0)]


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
