"""The audit's `reward`: the job's rewards on the audit's responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from refine_core.audit.job import AuditedJob
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Scored
from refine_core.context import Context
from refine_core.data.records import Problem
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.overlong import overlong_penalty
from refine_core.rollouts.rewards import Rollouts, WeightedRewards, total
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.builders import RewardedGrpo, RewardedPpo, listed_rewards
from refine_core.stages.data import JobData
from refine_core.user_code.functions import is_own

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator


@dataclass(frozen=True)
class AuditedReward:
    job: AuditedJob
    settings: RewardedGrpo | RewardedPpo
    data: JobData[Problem]

    def live(self, episodes: Sequence[Episode]) -> list[Mapping[str, float | None]]:
        """The parts that can read an environment or an episode's tokens. No model is loaded."""
        whole = [each for each in episodes if self._applies and not each.fault]
        parts = iter(self._functions.score(Rollouts.of(whole, _finished())).parts if whole else ())
        return [next(parts) if whole and not each.fault else {} for each in episodes]

    def add(self, context: Context[Any], generator: "TokenGenerator", audited: ModelAudit) -> None:
        if not context.ranks.leads:
            return
        if not self._applies:
            audited.found.explain(["reward"], "the audit has not the environment of training")
            return
        audited.found.explain(["reward"], "no reward applies to any response")
        by_id = {each.id: each for each in self.data.splits.eval}

        def episode(row: Scored) -> Episode:
            problem = replace(by_id[row.response.id], question=row.response.question)
            ids, turns = generator.chat.encode(row.text), [*row.response.turns]
            made = Episode(problem, 0, [], turns=turns, token_ids=ids, loss_mask=[True] * len(ids))
            return made if turns else made.answering(row.text)

        known = audited.live_rewards or [{} for _ in audited.rows]
        pairs = [
            (r, own) for r, own in zip(audited.rows, known, strict=True) if not r.response.fault
        ]
        rollouts = Rollouts.of([episode(row) for row, _ in pairs], _finished())
        generator.close()  # A reward model needs the room that vLLM took.
        reward = listed_rewards(self.job, self.job.method, self.settings)
        scores = reward.score(rollouts, [own for _, own in pairs]).parts if pairs else []
        for (row, _), parts in zip(pairs, scores, strict=True):
            own = total(parts, reward.weights)
            penalty = overlong_penalty(row.response.tokens or 0, self.settings)
            row.note(reward=None if own is None else own + penalty)
        for row in (row for row in audited.rows if row.response.fault):
            row.note(reward=None)

    @property
    def _applies(self) -> bool:
        return self.settings.environment in (None, self.job.audit.environment)

    @cached_property
    def _functions(self) -> WeightedRewards:
        name = Toolbox(self.settings).reward_name if self.settings.environment else None
        own = [spec for spec in self.settings.rewards if is_own(spec.function or "")]
        return WeightedRewards(own, self.job, name)


def _finished() -> Any:
    """A reward that follows a schedule is measured as it stands at the end of training."""
    from transformers import TrainerState

    return TrainerState(global_step=1, max_steps=1)
