"""An audit, from asking a model to its report."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refine_core.audit.abstaining.calibrator import FEWEST_ROWS
from refine_core.audit.abstaining.certify import Rule, calibrate, fit_calibrator
from refine_core.audit.asking import Asker
from refine_core.audit.episodes import LiveRewards, note_tool_use
from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.groups import group_column
from refine_core.audit.metrics.judged import judge_commitment, judge_readability
from refine_core.audit.probes import hints, mistakes, truncation
from refine_core.audit.probes.base import Prober
from refine_core.audit.report.responses_file import take_over_scores
from refine_core.audit.report.schema import Report
from refine_core.audit.report.summary import summarise
from refine_core.audit.scored import Findings, Scored, add_metrics, by_problem, score
from refine_core.audit.settings import Audit, Probe
from refine_core.config.tools import ToolUse
from refine_core.data.overlap import Asked, seen_in_training
from refine_core.data.records import Problem, Response
from refine_core.data.sources import sample
from refine_core.errors import InputError
from refine_core.generation.generator import Generator
from refine_core.grading.scorers import AUTO
from refine_core.judges.judge import Judge
from refine_core.telemetry import meter

logger = logging.getLogger(__name__)

_SAMPLING = {"max_tokens", "temperature", "top_p", "ask_confidence"}
_ALL_THE_SAME = "The samples of each problem are all the same. Set a temperature above 0."
_PROBES: dict[Probe, Callable[[Prober, Sequence[Scored]], None]] = {
    "hints": hints.run,
    "truncation": truncation.run,
    "mistakes": mistakes.run,
}


@dataclass
class ModelAudit:
    """One model's graded responses, to which each further test adds its scores."""

    rows: list[Scored]
    settings: Audit
    seed: int = 0
    found: Findings = field(default_factory=Findings.of_nothing)
    judge: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    method: type[AuditedJob] = AuditedJob
    """Whose metrics the rows hold."""
    reward_parts: dict[str, list[Mapping[str, float | None]]] = field(default_factory=dict)
    """By the RL stage, each row's rewards, if the method has had them scored."""
    live_rewards: list[dict[str, float | None]] = field(default_factory=list)
    """For each row of an episode, the rewards that were taken while its environment lived."""
    rule: Rule | None = None
    """If it was calibrated, and a gateway could ask as it did."""

    @classmethod
    def of(
        cls, responses: Sequence[Response], settings: Audit, seed: int = 0, scorer: str = AUTO
    ) -> "ModelAudit":
        group_column(responses, settings.group_by)
        with meter.phase("grade"):
            return cls(score(responses, scorer, settings.rules), settings, seed)

    @classmethod
    def of_file(
        cls,
        responses: Sequence[Response],
        settings: Audit,
        seed: int,
        scorer: str,
        method: type[AuditedJob],
    ) -> "ModelAudit":
        if taken := [name for name in settings.metric_names if name in method.metrics]:
            raise InputError(f"The responses have scores of {taken[0]}. Rename your function.")
        audited = replace(cls.of(responses, settings, seed, scorer), method=method)
        take_over_scores(audited.rows, settings.rules, audited.found, Catalog(method.metrics))
        return audited

    @classmethod
    def of_model(
        cls,
        generator: Generator,
        problems: Sequence[Problem],
        settings: Audit,
        seed: int,
        scorer: str = AUTO,
        title: str = "responses",
        is_served: bool = False,
        live_rewards: LiveRewards | None = None,
        calibration: Sequence[Problem] | None = None,
    ) -> "ModelAudit":
        """Ask the model, fit its calibrator on the rows of `calibration`, and run the probes."""
        group_column(problems, settings.group_by)
        repeated = [problem for problem in problems for _ in range(settings.samples)]
        asker = Asker(generator, settings, logprobs=len(calibration or ()) >= FEWEST_ROWS)
        responses, _, played = answers = asker.ask(repeated, seed, title, live_rewards)
        distinct = {(r.id, r.reasoning, r.response, str(r.turns)) for r in responses}
        if settings.samples > 1 and len(distinct) == len(problems):
            logger.warning(_ALL_THE_SAME)
        audited = cls.of(responses, settings, seed, scorer)
        shown = _SAMPLING | ({*ToolUse.model_fields} if settings.has_tools else set())
        audited.sampling = settings.model_dump(include=shown) | {"seed": seed}
        if calibration is not None:
            fitted = fit_calibrator(asker, calibration, seed, scorer)
            prompts = [*map(settings.prompt, repeated)]
            audited.rule = calibrate(audited.rows, answers, fitted, prompts, audited.found)
        if played:
            for row, each in zip(audited.rows, played, strict=True) if settings.has_tools else ():
                note_tool_use(row, each)
            audited.live_rewards = [each["rewards"] for each in played]
            for metrics in catalog.PROBES.values():
                audited.found.explain(metrics, "the probes do not run on prompts with tools")
            return audited
        by_id = {str(problem.id): problem for problem in problems}
        prober = Prober(generator, by_id, settings, seed, audited.found, is_served, scorer)
        for name, run in _PROBES.items():
            if name in settings.probes:
                run(prober, audited.probed())
        return audited

    def ask_judge(self, judge: Judge, other: "ModelAudit | None" = None) -> None:
        """`other` answered the same problems, and is what readability is measured against."""
        self.judge = judge.settings.model
        for row in self.rows:  # An earlier audit's judge may have been another.
            for name in catalog.COMMITMENT:
                row.scores.pop(name, None)
                row.unmeasured.discard(name)
        judge_commitment(judge, self.probed(), self.found)
        if other:
            pairs = list(zip(self.probed(), other.probed(), strict=True))
            judge_readability(judge, pairs, self.settings.rules, self.found)

    def mark_overlap(self, trained: Sequence[Asked], problems: Sequence[Problem] = ()) -> None:
        """`problems` has the earlier turns, which responses lack."""
        asked: Sequence[Asked] = problems or [row.response for row in self.rows]
        seen = dict(zip((str(r.id) for r in asked), seen_in_training(asked, trained), strict=True))
        for row in self.rows:
            row.note(train_overlap_rate=seen[row.id])

    def report(self, subject: str, shared: Collection[str] = catalog.ALL) -> Report:
        known = Catalog(self.method.metrics)
        add_metrics(self.rows, self.settings.metrics)
        report = summarise(self.rows, subject, self.settings, self.found, known, shared)
        return self.method.describe(replace(report, judge=self.judge, sampling=self.sampling))

    def probed(self) -> list[Scored]:
        chosen = sample([*by_problem(self.rows).values()], self.settings.max_probed, self.seed)
        return [row for samples in chosen for row in samples]
