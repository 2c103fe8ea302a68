"""An audit, from asking a model to its report."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, Literal

from refine_core.audit.abstaining.calibrator import (
    FEWEST_ROWS,
    Calibrator,
    Features,
    features,
    token_features,
)
from refine_core.audit.abstaining.certificate import Asking, Certificate
from refine_core.audit.abstaining.certify import certify
from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.audit.episodes import LiveRewards, Played, note_tool_use, play_all, response_of
from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.compute import Measurements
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
from refine_core.grading.scorers import AUTO, NO_GOLD
from refine_core.judges.judge import Judge
from refine_core.telemetry import meter

logger = logging.getLogger(__name__)

_SAMPLING = {"max_tokens", "temperature", "top_p", "ask_confidence"}
_ALL_THE_SAME = "The samples of each problem are all the same. Set a temperature above 0."
_CALIBRATION_SEED = 2**32
"""Added to the audit's, so that no row of the two has the same random numbers."""
_TOO_FEW = (
    "there are {} held-out rows to fit a calibrator on, and it needs {} with a verdict. Give "
    "audit.calibration_data, or leave rows of data.train out with data.max_train"
)
_PROBES: dict[Probe, Callable[[Prober, Sequence[Scored]], None]] = {
    "hints": hints.run,
    "truncation": truncation.run,
    "mistakes": mistakes.run,
}


@dataclass(frozen=True)
class _Asker:
    generator: Generator
    settings: Audit
    logprobs: bool

    def ask(
        self, problems: Sequence[Problem], seed: int, title: str, rewards: LiveRewards | None = None
    ) -> tuple[list[Response], list[Features], list[Played]]:
        """With what each response's tokens tell, and the episodes if there are tools."""
        generator, settings = self.generator, self.settings
        if settings.has_tools or any(problem.tools for problem in problems):
            played = play_all(generator, problems, settings, seed, title, rewards, self.logprobs)
            responses = [*map(response_of, problems, played)]
            return responses, [each["token_features"] for each in played], played
        prompts = [settings.prompt(problem) for problem in problems]
        with meter.phase("sample"):
            replies = generator.generate(prompts, settings.sampling(seed), title, self.logprobs)
        responses = [
            Response.to(p, c.text, reasoning=c.reasoning, tokens=c.tokens, truncated=c.truncated)
            for p, c in zip(problems, replies, strict=True)
        ]
        return responses, [token_features(each.logprobs) for each in replies], []

    def calibrator(self, problems: Sequence[Problem], seed: int, scorer: str) -> Calibrator | None:
        """None if too few of the answers have a verdict."""
        responses, of_tokens, _ = self.ask(problems, seed + _CALIBRATION_SEED, "calibration")
        with meter.phase("grade"):
            rows = score(responses, scorer, self.settings.rules)
        known = [pair for pair in zip(rows, of_tokens, strict=True) if pair[0].correct is not None]
        if len(known) < FEWEST_ROWS:
            return None
        return Calibrator.fit([*starmap(_features, known)], [bool(r.correct) for r, _ in known])


def _features(row: Scored, of_tokens: Features) -> Features:
    return features(row.grade.confidence, bool(row.response.truncated), of_tokens)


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
    live_rewards: list[dict[str, float | None]] = field(default_factory=list)
    """For each row of an episode, the rewards that were taken while its environment lived."""
    calibrator: Calibrator | None = None
    familiarity: Familiarity | None = None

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
        asker = _Asker(generator, settings, logprobs=len(calibration or ()) >= FEWEST_ROWS)
        responses, of_tokens, played = asker.ask(repeated, seed, title, live_rewards)
        distinct = {(r.id, r.reasoning, r.response, str(r.turns)) for r in responses}
        if settings.samples > 1 and len(distinct) == len(problems):
            logger.warning(_ALL_THE_SAME)
        audited = cls.of(responses, settings, seed, scorer)
        shown = _SAMPLING | ({*ToolUse.model_fields} if settings.has_tools else set())
        audited.sampling = settings.model_dump(include=shown) | {"seed": seed}
        if calibration is not None:
            fitted = asker.calibrator(calibration, seed, scorer) if asker.logprobs else None
            audited._calibrate(fitted, len(calibration), of_tokens, [] if played else repeated)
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

    def _calibrate(
        self,
        fitted: Calibrator | None,
        rows: int,
        of_tokens: Sequence[Features],
        problems: Sequence[Problem],
    ) -> None:
        """`problems` has each row's. Episodes have none, since no gateway plays them."""
        self.calibrator, names = fitted, ["calibrated_confidence", "unfamiliar_rate"]
        if not fitted:
            is_off = self.settings.max_calibration == 0
            lack = "audit.max_calibration is 0" if is_off else _TOO_FEW.format(rows, FEWEST_ROWS)
            if all(row.grade.reason == NO_GOLD for row in self.rows):
                lack = "the problems have no gold answers"
            return self.found.explain(names, lack)
        for row, own in zip(self.rows, of_tokens, strict=True):
            chance = None if row.response.fault else fitted.confidence(_features(row, own))
            row.note(calibrated_confidence=chance)
        self.found.explain(names, "no episode was whole")
        source = "stated confidence alone, as the server gives no log-probabilities"
        if any(of_tokens):
            source = "stated confidence and token probabilities"
        self.found.notes.append(f"The calibrator is fitted on {fitted.rows} rows, from {source}.")
        if not problems:
            return self.found.explain(["unfamiliar_rate"], "no gateway plays episodes with tools")
        self.familiarity, familiar = Familiarity.fit([*map(self.settings.prompt, problems)])
        for row, is_familiar in zip(self.rows, familiar, strict=True):
            row.note(unfamiliar_rate=not is_familiar)
        return None

    @property
    def is_certifiable(self) -> bool:
        return self.familiarity is not None

    def certificate(self, precision: Literal["bf16", "fp32"], sha256: str | None) -> Certificate:
        assert self.calibrator and self.familiarity
        settings, contexts = self.settings, [row.response.context for row in self.rows]
        systems = {
            own[0]["content"] if own and own[0]["role"] == "system" else None for own in contexts
        }
        system = systems.pop() if len(systems) == 1 else None
        asking = Asking(settings.sampling(self.seed), settings.rules, system, settings.request)
        measured = Measurements(self.rows, settings.rules, settings.max_error, {})
        return certify(measured, self.calibrator, self.familiarity, asking, precision, sha256)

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
