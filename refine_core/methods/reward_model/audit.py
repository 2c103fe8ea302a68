"""The audit of a reward model. Each pair is one response: the answer that the model picks.

A prompt's pairs are the samples of one problem, so every interval is clustered by prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Findings, Scored
from refine_core.audit.settings import Audit
from refine_core.context import Context, Summary
from refine_core.data.records import Preference, Problem, Response
from refine_core.data.sources import Splits
from refine_core.grading.grader import Grade
from refine_core.methods.reward_model.metrics import LENGTH, METRICS
from refine_core.methods.reward_model.settings import STAGE, RewardModelJob
from refine_core.stages.audit import report_models
from refine_core.stages.pairs import (
    Ranking,
    above,
    longer_wins,
    on_baseline,
    pair_scores,
    rankings_of,
)
from refine_core.telemetry import meter

Rewards = Sequence[float | None]
_UNREAD = "the model cannot read so much, or gives no number"


def audit(context: Context[RewardModelJob], splits: Splits[Preference]) -> Summary:
    job, rankings, longer = context.job, rankings_of(splits.eval), longer_wins(splits.train)
    audited = {
        stage: audit_scores(rankings, _scores(context, stage, rankings), longer, job.audit)
        for stage in [*dict.fromkeys(job.audit.baselines), STAGE]
    }
    summary = report_models(context, [STAGE], audited, [r.problem for r in rankings], splits)
    return summary | {"responses": len(audited[STAGE].rows)}


def _scores(
    context: Context[RewardModelJob], stage: str, rankings: Sequence[Ranking]
) -> list[Rewards]:
    """From the export, as a later stage would get them."""
    from refine_core.models.loading import ModelSpec
    from refine_core.models.reward_model import RewardModel

    model = RewardModel(ModelSpec.of(context.job, context.model_of(stage)))
    prompts = [each.problem.prompt for each in rankings for _ in each.answers]
    answers = [text for each in rankings for text in each.answers]
    with meter.phase("grade"):
        found = model.score(prompts, answers, f"audit of {stage}", context.journal(stage))
    scores = (x if x is not None and math.isfinite(x) else None for x in found)
    return [[next(scores) for _ in each.answers] for each in rankings]


def audit_scores(
    rankings: Sequence[Ranking], rewards: Sequence[Rewards], longer: bool, settings: Audit
) -> ModelAudit:
    """`rewards` has a score for each answer. `longer` is the direction of the length baseline."""
    rows = [
        _scored(each.problem, (each.answers[a], each.answers[b]), (own[a], own[b]), longer)
        for each, own in zip(rankings, rewards, strict=True)
        for a, b in each.pairs
    ]
    found = Findings()
    found.explain(METRICS, "no pair could be scored")
    found.explain(LENGTH, "no scored pair has such lengths")
    found.notes.append(
        f"A response is the model's pick in one of {len(rows)} pairs, and each of {len(rankings)} "
        "prompts counts once. Its confidence is the sigmoid of the margin between the two scores. "
        + on_baseline(longer)
    )
    return ModelAudit(rows, settings, found=found)


def _scored(problem: Problem, answers: tuple[str, str], rewards: Rewards, longer: bool) -> Scored:
    """The better answer is the first."""
    (better, worse), (own, other) = answers, rewards
    problem, sign = replace(problem, gold=None), len(better) - len(worse)
    if own is None or other is None:
        grade = Grade(None, "unscored", None, False, frozenset(), False, reason=_UNREAD)
        row = Scored(Response.to(problem, ""), grade)
        row.sequel.extend([("better", better), ("worse", worse)])
        other_way = "accuracy_shorter_preferred" if sign > 0 else "accuracy_longer_preferred"
        row.lack(METRICS.keys() - ({other_way} if sign else LENGTH.keys()))
        return row
    # The alphabet breaks a tie, since the pick must not depend on the label.
    is_right, hit = (own, better) > (other, worse), above(own, other)
    confidence = float(scipy.special.expit(abs(own - other)))
    grade = Grade(None, "correct" if is_right else "wrong", confidence, False, frozenset(), False)
    row = Scored(Response.to(problem, answers[not is_right], confidence=confidence), grade)
    row.sequel.append(("passed over", answers[is_right]))
    row.sequel.append(("scores", f"{max(own, other):.4f} against {min(own, other):.4f}"))
    row.note(**pair_scores(Ranking(problem, [*answers], [(0, 1)]), rewards, longer))
    row.note(log_loss=float(np.logaddexp(0, other - own)))
    if sign:
        picked, preferred = hit if sign > 0 else 1 - hit, float(sign > 0)
        row.note(longer_picked_rate=picked, longer_preferred_rate=preferred)
        row.note(length_bias=picked - preferred)
        row.note(**{f"accuracy_{'longer' if sign > 0 else 'shorter'}_preferred": hit})
    return row
