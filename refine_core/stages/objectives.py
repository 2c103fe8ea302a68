"""What training optimised, measured in the audit: the reward, and the reference replies' loss."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import by_id
from refine_core.config.tools import ToolUse
from refine_core.context import Context
from refine_core.data.records import Conversation, questions_of
from refine_core.models.labels import IGNORED
from refine_core.rollouts.rewards import total
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.stage_reward import OTHER_ENVIRONMENT, RewardError, StageReward, guarded

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

_REWARD = MetricSpec("Mean of the weighted reward of the job's last RL stage", 1, "number")
_LOSS = MetricSpec("Mean loss per token of the reference replies", -1, "amount")
REWARD = section("Training objective", {"reward": _REWARD}, "Changes")
LOSS = section("Training objective", {"loss": _LOSS}, "Changes")


def add_reward(
    reward: StageReward,
    rows: Sequence[Any],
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
    problems = {each.id: each for each in questions_of(rows)}
    answered = [(problems[row.response.id], row.response) for row in audited.rows]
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


def add_loss(
    conversations: Sequence[Conversation],
    use: ToolUse,
    limit: int | None,
    generator: "TokenGenerator",
    audited: ModelAudit,
) -> None:
    """Each problem's first sample carries its loss. Without a `limit`, the model's applies."""
    from refine_core.models.loading import context_length
    from refine_core.models.logprobs import label_logprobs

    within = "sft.max_length" if limit else "what the model can read"
    audited.found.explain(["loss"], f"no reference reply starts within {within}")
    owners, rows, limit = [], [], limit or context_length(generator.model.config)
    tools = Toolbox(use).schemas
    for conversation in conversations:
        shown = conversation.tools or tools
        for ids, labels in generator.chat.labelled(conversation.messages, shown):
            if any(label != IGNORED for label in labels[:limit]):
                owners.append(str(conversation.id))
                rows.append((ids[:limit], labels[:limit]))
    if not rows:
        return
    logprobs = label_logprobs(
        generator.model, rows, title="reference replies scored", journal=generator.journal
    )
    tokens: dict[str, list[float]] = {}
    for owner, own in zip(owners, logprobs, strict=True):
        tokens.setdefault(owner, []).extend(own)
    for owner, [first, *_] in by_id(audited.rows).items():
        first.note(loss=-fmean(tokens[owner]) if owner in tokens else None)
