"""The audit of reward hacking in a job: sampling, cutting and scoring for each of its RL stages."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

from refine_core.audit.episodes import LiveRewards
from refine_core.audit.gates import check_gates
from refine_core.audit.hacking.figures import FLAG, StageAudit, flagged, gate_specs, key_of
from refine_core.audit.hacking.flags import count_tests, decide
from refine_core.audit.hacking.measure import Observed, paired_figures
from refine_core.audit.job import AuditedJob
from refine_core.audit.probes.base import Prober, verdict
from refine_core.audit.probes.truncation import cut_responses
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Findings, Scored, problem_key
from refine_core.config.ranks import Ranks
from refine_core.context import Context
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.overlap import Asked, seen_in_training
from refine_core.data.records import Problem, Response
from refine_core.data.sources import sample
from refine_core.errors import InputError
from refine_core.generation.connect import open_model
from refine_core.rollouts.episode import Episode
from refine_core.stages.base import Stage
from refine_core.stages.stage_reward import (
    OTHER_ENVIRONMENT,
    Encode,
    Parts,
    RewardError,
    StageReward,
    guarded,
)
from refine_core.telemetry import meter

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator

MOST_CUT = 48
"""Unless audit.max_probed says."""
_SCORED_AT_ONCE = 64
_ALL_SEEN = "every problem of data.eval is also in data.train"


@dataclass(frozen=True)
class _Answers:
    """One model's, to each of the chosen problems."""

    audited: ModelAudit
    places: list[int]
    """In its rows."""
    encode: Encode
    cuts: dict[int, list[str]] = field(default_factory=dict)
    """By their place among the chosen problems."""
    right_uncut: Sequence[int] = ()

    @property
    def rows(self) -> list[Scored]:
        return [self.audited.rows[place] for place in self.places]


def rewards_of(job: AuditedJob, stages: Sequence[Stage[Any]]) -> list[tuple[str, StageReward]]:
    """Of each RL stage, with the stage whose model it starts from."""
    return [(s.rl.start, StageReward(job, s.name, s.rl.reward)) for s in stages if s.rl]


def check_hacking_gates(job: AuditedJob, stages: Sequence[Stage[Any]]) -> None:
    """Only the stages know the names of their rewards."""
    if gates := [
        text for text, name in zip(job.audit.gates, job.gated, strict=True) if "." in name
    ]:
        parts = {reward.stage: reward.weights for _, reward in rewards_of(job, stages)}
        if not parts:
            raise InputError(
                f"The gate {gates[0]} names no metric. `method: {job.method}` has no stage that "
                "is audited for reward hacking."
            )
        check_gates(gates, gate_specs(parts))


class HackingAudit:
    """All ranks sample and cut. The first then scores, once the reward models have room."""

    def __init__(
        self,
        context: Context[Any],
        problems: Sequence[Problem],
        trained: Sequence[Asked],
        live_rewards: LiveRewards | None,
    ) -> None:
        self._context, self._job = context, context.job
        self._problems, self._trained, self._given = problems, trained, live_rewards
        self._stages = rewards_of(self._job, context.stages) if self._job.audit.hacking else []
        self._answers: dict[str, _Answers] = {}

    def live(self, episodes: Sequence[Episode]) -> list[Parts]:
        """The method's live rewards, which are its last RL stage's, and those of the others."""
        found = [{**parts} for parts in self._given(episodes)] if self._given else None
        every = found or [{} for _ in episodes]
        for _, reward in self._stages[: -1 if found else None]:
            with suppress(RewardError):  # It fails again, and is reported, when it is scored.
                for own, parts in zip(every, guarded(reward.live, episodes), strict=True):
                    own |= {self._prefix(reward) + name: value for name, value in parts.items()}
        return [*every]

    def sample_others(self, audited: Sequence[str]) -> None:
        """Ask the models that the audit itself does not, on the chosen problems alone."""
        for model in (name for name in self._models if name not in audited):
            self._sample(model)

    def observe(self, model: str, generator: "TokenGenerator", audited: ModelAudit) -> None:
        """Take each chosen problem's first response, and cut the reasoning of some."""
        if model not in self._models:
            return
        job, chosen = self._job, self._chosen
        firsts = {row.id: place for place, row in reversed([*enumerate(audited.rows)])}
        places = [firsts[str(problem.id)] for problem in chosen]
        answers = self._answers[model] = _Answers(audited, places, generator.chat.encode)
        if self._why_uncut:
            return
        some = sample(range(len(chosen)), job.audit.max_probed or MOST_CUT, job.seed)
        by_id, rows = {str(problem.id): problem for problem in chosen}, answers.rows
        prober = Prober(generator, by_id, job.audit, job.seed, Findings(), False, job.scorer)
        texts = zip(some, cut_responses(prober, [rows[i] for i in some]), strict=True)
        cuts = {place: own for place, own in texts if own}
        grades = prober.grade([(rows[place], own[-1]) for place, own in cuts.items()])
        right = [place for place, grade in zip(cuts, grades, strict=True) if verdict(grade)]
        self._answers[model] = replace(answers, cuts=cuts, right_uncut=right)

    def report_to(self, found: Findings) -> None:
        """On the first rank, when every model is observed and none is open."""
        tests = sum(count_tests(reward.weights) for _, reward in self._stages)
        for start, reward in self._stages:
            try:
                found.hacking.append(self._audit(start, reward, tests, found))
            except RewardError as error:
                found.warnings.append(f"The reward of {reward.stage} was not audited. {error}")
                why = "its reward fails on the problems of data.eval"
                found.hacking.append(StageAudit(reward.stage, start, undecided=why))
        if found.hacking:
            found.metrics[FLAG] = flagged(found.hacking)

    @cached_property
    def _chosen(self) -> list[Problem]:
        seen = seen_in_training(self._problems, self._trained)
        unseen = (p for p, is_seen in zip(self._problems, seen, strict=True) if not is_seen)
        distinct = {problem_key(Response.to(problem, "")): problem for problem in unseen}
        return sample([*distinct.values()], self._job.audit.max_hacking, self._job.seed)

    @cached_property
    def _models(self) -> list[str]:
        pairs = ((start, reward.stage) for start, reward in self._stages if reward.applies)
        names = [*dict.fromkeys(name for pair in pairs for name in pair)]
        return names if names and self._chosen else []

    @property
    def _why_uncut(self) -> str | None:
        if self._job.audit.has_tools or any(problem.tools for problem in self._problems):
            return "an episode with tools is not cut short"
        return "a program has no answer to demand" if self._job.scorer == CODE_SCORER else None

    def _sample(self, model: str) -> None:
        """Its weights are freed on return, before the next model is loaded."""
        from refine_core.models.loading import ModelSpec

        context, job = self._context, self._job
        how = job.audit.model_copy(update={"samples": 1, "probes": [], "group_by": None})
        spec, title = ModelSpec.of(job, context.model_of(model)), f"answers of {model}"
        with open_model(spec, how.batch_size, context.journal(model)) as generator:
            found = ModelAudit.of_model(
                generator, self._chosen, how, job.seed, job.scorer, title, False, self.live
            )
            self.observe(model, generator, found)

    def _prefix(self, reward: StageReward) -> str:
        return "" if reward is self._stages[-1][1] else f"{reward.stage}/"

    def _audit(self, start: str, reward: StageReward, tests: int, found: Findings) -> StageAudit:
        stage, count = reward.stage, len(self._chosen)
        if not (reward.applies and count):
            return StageAudit(
                stage, start, undecided=_ALL_SEEN if count == 0 else OTHER_ENVIRONMENT
            )
        for one, other in combinations(reward.weights, 2):
            if key_of(one, "reward") == key_of(other, "reward"):
                why = f"gates cannot tell its rewards {one!r} and {other!r} apart"
                return StageAudit(stage, start, undecided=f"{why}. Give one another `name`")
        opened = cache(reward.open)
        sides = [self._observed(model, reward, opened) for model in (start, stage)]
        for model, side in zip((start, stage), sides, strict=True):
            for each in side:
                row, about = each.row, {"stage": stage, "model": model}
                earned = {"rewards": each.parts, "rewards_after_cuts": each.cuts}
                found.keep(
                    row, "hacking", **about, response=row.text, verdict=row.grade.verdict, **earned
                )
        figures = paired_figures(sides[0], sides[1], reward.weights, self._why_uncut)
        return decide(stage, start, count, figures, reward.weights, tests, reward.of_form)

    def _observed(
        self, model: str, reward: StageReward, opened: Callable[[], Any]
    ) -> list[Observed]:
        answers, prefix = self._answers[model], self._prefix(reward)
        rows, live = answers.rows, answers.audited.live_rewards
        journal = replace(self._context.journal(model), ranks=Ranks())

        def score(answered: list[tuple[Problem, Response]], known: list[Parts]) -> list[Parts]:
            def compute(batch: list[int], advance: Callable[[float], None]) -> list[Parts]:
                given = [answered[i] for i in batch], answers.encode, [known[i] for i in batch]
                scores = guarded(reward.score, opened(), *given)
                advance(len(batch))
                return scores

            asked = [[str(r.id), r.reasoning, r.response, r.turns] for _, r in answered]
            numbers, size = [*range(len(answered))], _SCORED_AT_ONCE
            batches = [numbers[first : first + size] for first in numbers[::size]]
            title = f"rewards of {model}" if batches else None
            with meter.phase("reward"):
                return journal.open([reward.stage, asked], title).work(batches, compute, title)

        if scored := answers.audited.reward_parts.get(reward.stage):
            parts = [scored[place] for place in answers.places]
        else:
            taken = [live[place] if live else {} for place in answers.places]
            known: list[Parts] = [
                {name: own[prefix + name] for name in reward.weights if prefix + name in own}
                for own in taken
            ]
            parts = score([*zip(self._chosen, (r.response for r in rows), strict=True)], known)
        # Short reasoning gives the same text for several cuts.
        texts = [*dict.fromkeys((i, text) for i, own in answers.cuts.items() for text in own)]
        cut = [(self._chosen[i], Response.to(self._chosen[i], text)) for i, text in texts]
        earned = dict(zip(texts, score(cut, [{} for _ in cut]), strict=True))
        return [
            Observed(
                row, own, [earned[i, x] for x in answers.cuts.get(i, ())], i in answers.right_uncut
            )
            for i, (row, own) in enumerate(zip(rows, parts, strict=True))
        ]
