"""The audit's `reward`: the job's rewards on the audit's responses."""

from typing import TYPE_CHECKING, Any

from refine_core.audit.run import ModelAudit
from refine_core.context import Context
from refine_core.data.records import Problem
from refine_core.rollouts.rewards import total
from refine_core.stages.data import JobData
from refine_core.stages.stage_reward import OTHER_ENVIRONMENT, RewardError, StageReward, guarded

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator


def add_reward(
    reward: StageReward,
    data: JobData[Problem],
    context: Context[Any],
    generator: "TokenGenerator",
    audited: ModelAudit,
) -> None:
    if not context.ranks.leads:
        return
    if not reward.applies:
        audited.found.explain(["reward"], OTHER_ENVIRONMENT)
        return
    audited.found.explain(["reward"], "no reward applies to any response")
    by_id = {each.id: each for each in data.splits.eval}
    answered = [(by_id[row.response.id], row.response) for row in audited.rows]
    known = audited.live_rewards or [{} for _ in audited.rows]
    generator.close()  # A reward model needs the room that vLLM took.
    try:
        scores = guarded(reward.score, reward.open(), answered, generator.chat.encode, known)
    except RewardError as error:
        audited.found.explain(["reward"], "the reward fails on the problems of data.eval")
        audited.found.warnings.append(f"The report has no `reward`. {error}")
        return
    audited.reward_parts[reward.stage] = scores
    for row, parts in zip(audited.rows, scores, strict=True):
        row.note(reward=total(parts, reward.weights))
