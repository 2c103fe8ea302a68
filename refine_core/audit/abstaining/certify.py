"""Calibrating an audit's responses, and making its certificate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Literal

from refine_core.audit.abstaining.calibrator import FEWEST_ROWS, Calibrator, Features, features
from refine_core.audit.abstaining.certificate import Asking, Certificate
from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.audit.asking import Answers, Asker
from refine_core.audit.metrics.compute import Measurements
from refine_core.audit.scored import Findings, Scored, score
from refine_core.audit.settings import Audit
from refine_core.audit.stats import abstention, intervals
from refine_core.data.records import Problem
from refine_core.errors import RefineError, StoppedError, TransientError
from refine_core.generation.generator import Prompt
from refine_core.grading.scorers import NO_GOLD
from refine_core.telemetry import meter

SCORES = ("calibrated_confidence", "unfamiliar_rate")
_OTHER_SEED = 2**32
"""Added to the audit's, so that no row of the two has the same random numbers."""
_GIVE_ROWS = "Give rows like the audited ones as audit.calibration_data"


@dataclass(frozen=True)
class Rule:
    """What decides whether an answer is given, but for the threshold."""

    calibrator: Calibrator
    familiarity: Familiarity


def fit_calibrator(
    asker: Asker, problems: Sequence[Problem], seed: int, scorer: str
) -> Calibrator | str:
    """Or why there is none. Nobody has checked these rows, and they must not cost the audit."""
    known: list[tuple[Scored, Features]] = []
    if asker.settings.max_calibration == 0:
        return "audit.max_calibration is 0"
    if len(problems) >= FEWEST_ROWS:
        try:
            asked = replace(asker, skip_refused=True).ask(
                problems, seed + _OTHER_SEED, "calibration"
            )
            with meter.phase("grade"):
                rows = score(asked.responses, scorer, asker.settings.rules)
        except (StoppedError, TransientError):
            raise
        except RefineError as error:
            return f"its rows could not be judged: {str(error).rstrip('.')}. {_GIVE_ROWS}"
        known = [x for x in zip(rows, asked.of_tokens, strict=True) if x[0].correct is not None]
    if len(known) < FEWEST_ROWS:
        return (
            f"a calibrator needs {FEWEST_ROWS} held-out rows with a verdict, and there are "
            f"{len(known) if len(problems) >= FEWEST_ROWS else len(problems)}. {_GIVE_ROWS}"
        )
    return Calibrator.fit([*starmap(_features, known)], [bool(row.correct) for row, _ in known])


def calibrate(
    rows: Sequence[Scored],
    answers: Answers,
    fitted: Calibrator | str,
    prompts: Sequence[Prompt],
    found: Findings,
) -> Rule | None:
    """Give each row its scores. Episodes get no rule, since no gateway plays them."""
    if isinstance(fitted, str):
        has_gold = any(row.grade.reason != NO_GOLD for row in rows)
        found.explain(SCORES, fitted if has_gold else "the problems have no gold answers")
        return None
    for row, own in zip(rows, answers.of_tokens, strict=True):
        chance = None if row.response.fault else fitted.confidence(_features(row, own))
        row.note(calibrated_confidence=chance)
    source = "stated confidence alone, as the server gives no log-probabilities"
    if any(answers.of_tokens):
        source = "stated confidence and token probabilities"
    found.notes.append(f"The calibrator is fitted on {fitted.rows} rows, from {source}.")
    if answers.played:
        found.explain(["calibrated_confidence"], "no episode was whole")
        found.explain(["unfamiliar_rate"], "no gateway plays episodes with tools")
        return None
    familiarity, familiar = Familiarity.fit(prompts)
    for row, is_familiar in zip(rows, familiar, strict=True):
        row.note(unfamiliar_rate=not is_familiar)
    return Rule(fitted, familiarity)


def certify(
    rows: Sequence[Scored],
    rule: Rule,
    settings: Audit,
    seed: int,
    precision: Literal["bf16", "fp32"],
    model_sha256: str | None,
) -> Certificate:
    """The rows must know by now whether training had their questions."""
    measured = Measurements(rows, settings.rules, settings.max_error, {})
    metrics = measured.metrics()
    unfamiliar = metrics["unfamiliar_rate"]
    return Certificate(
        rule.calibrator,
        rule.familiarity,
        Asking(settings.sampling(seed), settings.rules, _shared_system(rows), settings.request),
        settings.max_error,
        measured.threshold,
        coverage=metrics["safe_coverage"].value or 0.0,
        unfamiliar_rate=unfamiliar.value or 0.0,
        unfamiliar_bound=unfamiliar.high or 1.0,
        precision=precision,
        model_sha256=model_sha256,
        advice=_advice(measured) if measured.threshold is None else None,
    )


def _features(row: Scored, of_tokens: Features) -> Features:
    return features(row.grade.confidence, bool(row.response.truncated), of_tokens)


def _shared_system(rows: Sequence[Scored]) -> str | None:
    openings = (row.response.prompt[0] for row in rows)
    systems = {turn["content"] if turn["role"] == "system" else None for turn in openings}
    return systems.pop() if len(systems) == 1 else None


def _advice(measured: Measurements) -> str:
    """It goes on from "as"."""
    new, again = measured.is_new, "and run the job again. It then says which stage to --redo"
    if not new.any():
        return f"training had every audited question. Give others as data.eval, {again}."
    answers = measured.certified[new], measured.c[new], measured.problem[new], measured.max_error
    count, fixes = intervals.count_problems(measured.problem[new]), []
    if needed := abstention.problems_needed(*answers):
        fixes.append(f"audit about {needed:,} problems or more (data.eval and data.max_eval)")
    if error := abstention.error_within_reach(*answers):
        fixes.append(f"allow an error of {error:g} (audit.max_error)")
    fixes.append("train a model that is right more often")
    return (
        f"its audit of {count:,} unseen problems shows none to hold the error to "
        f"{measured.max_error:g}. To get one, {', or '.join(fixes)}, {again}."
    )
