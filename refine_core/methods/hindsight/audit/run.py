"""The audit: a model as it is served, under the bad marker, on the pairs, and on general text."""

from collections.abc import Sequence
from dataclasses import replace

from refine_core.audit import scored
from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.judged import judge_quality
from refine_core.audit.probes.base import minus
from refine_core.audit.run import ModelAudit
from refine_core.audit.stats.intervals import undefined
from refine_core.context import Context, Summary
from refine_core.data.records import Preference, Problem
from refine_core.data.sources import Splits
from refine_core.generation.chat import Chat
from refine_core.generation.local import LocalGenerator, TokenGenerator
from refine_core.grading.reasoning import after_reasoning
from refine_core.judges.judge import Judge
from refine_core.judges.prompts import as_text
from refine_core.methods.hindsight.audit.metrics import GENERAL_TEXT
from refine_core.methods.hindsight.audit.pairwise import Preferences
from refine_core.methods.hindsight.audit.rouge import rouge
from refine_core.methods.hindsight.passages import Logprobs, passage, perplexities
from refine_core.methods.hindsight.rows import Case, cases_of
from refine_core.methods.hindsight.settings import HindsightJob
from refine_core.methods.hindsight.template import marking, switch_off_thinking
from refine_core.methods.hindsight.tokens import shortened
from refine_core.models.loading import ModelSpec, context_length
from refine_core.models.logprobs import label_logprobs
from refine_core.stages.audit import audit_models

_UNDER_BAD = ("accuracy_bad", "accuracy_over_bad", "rouge_over_bad")
_ACCURACIES = ("preference_accuracy", "preference_accuracy_asked", "preference_accuracy_likelihood")


def audit(
    context: Context[HindsightJob], splits: Splits[Preference], texts: Sequence[str]
) -> Summary:
    job, cases, on_text = context.job, cases_of(splits.eval), dict[str, Logprobs]()

    def read_text(stage: str, generator: TokenGenerator) -> None:
        assert job.hindsight.general_text
        model, title = generator.model, f"general text read by {stage}"
        length = min(job.hindsight.general_text.max_length, context_length(model.config))
        rows = [passage(generator.chat, text, length) for text in texts]
        on_text[stage] = label_logprobs(model, rows, title=title, journal=generator.journal)

    def audit_model(stage: str, generator: TokenGenerator) -> ModelAudit:
        audited = _audit_model(context, stage, generator, cases)
        unknown = undefined("no hindsight.general_text is held out").metric
        audited.found.metrics |= dict.fromkeys(GENERAL_TEXT, unknown)
        if texts:
            read_text(stage, generator)
            audited.found.metrics |= perplexities(on_text["base"], on_text[stage])
        return audited

    if texts and "base" not in job.audit.baselines:
        spec = ModelSpec.of(job, job.model)
        read_text("base", LocalGenerator.load(spec, 1, context.journal("base")))
    problems = [case.problem for case in cases]
    return audit_models(context, ["hindsight"], problems, splits, audit_model, _ask_judge)


def _audit_model(
    context: Context[HindsightJob], stage: str, generator: TokenGenerator, cases: Sequence[Case]
) -> ModelAudit:
    job, chat, title = context.job, generator.chat, f"audit of {stage}"
    limit = context_length(ModelSpec.of(job, context.model_of(stage)).config)
    if stage == "base" and not any("</think>" in text for c in cases for text in c.references):
        # Else it would spend its tokens on a thought, where the trained model answers at once.
        switch_off_thinking(chat)
    room = limit - min(job.audit.max_tokens, limit // 2)
    problems = [_fitted(chat, case.problem, room) for case in cases]
    audited = ModelAudit.of_model(generator, problems, job.audit, job.seed, job.scorer, title)
    found, by_id = audited.found, {str(case.problem.id): case for case in cases}
    if cut := sum(own != case.problem for own, case in zip(problems, cases, strict=True)):
        found.notes.append(f"{cut} prompts are shortened, to leave the model room to answer.")
    # A last turn such as "Thanks" does not tell a reader or a judge what was asked.
    audited.rows[:] = [
        replace(row, response=replace(row.response, question=as_text(own.problem.prompt)))
        for row in audited.rows
        for own in [by_id[row.id]]
    ]
    for row in audited.rows:
        row.note(**rouge(after_reasoning(row.text), _replies(by_id[row.id])))
    found.explain(_UNDER_BAD, "this model was not trained to give bad answers")
    if stage != "base" and job.hindsight.trains_first("n"):
        _under_bad(job, generator, problems, by_id, audited)
    _on_pairs(Preferences(generator, cases, job.feedback), cases, audited, title)
    found.explain(catalog.WINS, "it needs a judge, and a second model to compare with")
    return audited


def _fitted(chat: Chat, problem: Problem, room: int) -> Problem:
    *context, last = shortened(chat, problem.prompt, room) or problem.prompt
    return replace(problem, question=last["content"], context=tuple(context))


def _replies(case: Case) -> list[str]:
    return [after_reasoning(text) for text in case.references]


def _under_bad(
    job: HindsightJob,
    generator: TokenGenerator,
    problems: Sequence[Problem],
    by_id: dict[str, Case],
    audited: ModelAudit,
) -> None:
    """The same problems with the same random numbers, so that the differences are paired."""
    how = job.audit.model_copy(update={"probes": []})
    with marking(generator.chat, job.feedback.bad):
        bad = ModelAudit.of_model(
            generator, problems, how, job.seed, job.scorer, "answers marked as bad"
        )
    for row, other in zip(audited.rows, bad.rows, strict=True):
        overlap = rouge(after_reasoning(other.text), _replies(by_id[row.id]))["rouge"]
        row.note(accuracy_bad=other.correct, accuracy_over_bad=minus(row.correct, other.correct))
        row.note(rouge_over_bad=row.scores["rouge"] - overlap)
        row.sequel.append(("under the bad marker", other.text))
    audited.found.explain(_UNDER_BAD, "no answer has a gold to be graded by")


def _on_pairs(own: Preferences, cases: Sequence[Case], audited: ModelAudit, title: str) -> None:
    """Each problem's first sample carries its scores."""
    samples, found = scored.by_id(audited.rows), audited.found
    for case, scores in zip(cases, own.scores(title), strict=True):
        samples[str(case.problem.id)][0].note(**dict.fromkeys(_ACCURACIES) | scores)
    found.explain(_ACCURACIES, "every pair is too long for the model")
    total = sum(len(case.pairs) for case in cases)
    found.notes.append(
        f"The preference accuracies count each of {len(cases)} prompts once, over {total} pairs. "
        "They measure in three ways, and only figures of one name compare."
    )
    if own.shortened or own.left_out:
        found.warnings.append(
            f"Of {total} pairs, {own.shortened} had their prompt shortened and {own.left_out} are "
            "left out, as the model cannot read so much."
        )


def _ask_judge(judge: Judge, audited: dict[str, ModelAudit]) -> None:
    base, final = audited.values()
    final.judge = judge.settings.model
    judge_quality(judge, [*zip(final.probed(), base.probed(), strict=True)], final.found)
    final.found.notes.append("The wins are against the base model.")
