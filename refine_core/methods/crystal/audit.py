"""A trained model's answers: for the audit, and for `refine ask`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from refine_core.audit.metrics.judged import NO_VERDICT
from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Findings, Scored
from refine_core.data.layouts.choices import split_choices
from refine_core.data.records import Choices, Response
from refine_core.data.sources import source_of
from refine_core.errors import InputError
from refine_core.generation.local import LocalGenerator, TokenGenerator
from refine_core.grading.grader import Grade
from refine_core.judges.judge import Judge
from refine_core.judges.prompts import support_prompt
from refine_core.judges.verdicts import support_verdict
from refine_core.methods.crystal.metrics import METRICS, SUPPORT
from refine_core.methods.crystal.prompts import Prompts
from refine_core.methods.crystal.reasoner import Thought, think
from refine_core.methods.crystal.settings import CrystalJob
from refine_core.models.loading import ModelSpec
from refine_core.telemetry import meter

logger = logging.getLogger(__name__)

_SAMPLING = {"max_tokens", "temperature", "top_p", "statements", "combine", "no_knowledge_votes"}
_NO_NAMES = "it needs a `name` for each source in data.train and data.eval"


def audit_model(
    job: CrystalJob, stage: str, generator: TokenGenerator, questions: Sequence[Choices]
) -> ModelAudit:
    """Direct QA answers without knowledge, as it was trained."""
    how, prompts = job.audit, Prompts(generator.chat, job.max_question_tokens)
    repeated = [question for question in questions for _ in range(how.samples)]
    count = 0 if stage == "direct" else how.statements
    with meter.phase("sample"):
        thoughts = _think(job, generator, prompts, repeated, count, f"audit of {stage}")
    rows, found = [_scored(thought, job) for thought in thoughts], Findings()
    found.explain(METRICS, "Direct QA states no knowledge")
    if count:
        found.explain(SUPPORT, "it needs a judge")
    named = any("seen_set_rate" in row.scores for row in rows)
    for kind in ("seen", "unseen"):
        found.explain([f"mean_accuracy_{kind}"], f"no data set is {kind}" if named else _NO_NAMES)
    found.explain(["seen_set_rate"], _NO_NAMES)
    if shortened := prompts.count_shortened(questions):
        found.warnings.append(f"{shortened} questions were shortened. Raise max_question_tokens.")
    if count:
        for row, thought in zip(rows, thoughts, strict=True):
            found.keep(row, "knowledge", statements=thought.statements, scores=thought.informed)
    sampling = how.model_dump(include=_SAMPLING) | {"seed": job.seed}
    return ModelAudit(rows, how, job.seed, found, sampling=sampling)


def judge_support(judge: Judge, audited: dict[str, ModelAudit]) -> None:
    """The judge sees the answer that was picked, and not the gold."""
    for each in audited.values():
        if not (rows := [row for row in each.probed() if row.response.reasoning]):
            continue
        said = (row.response for row in rows)
        prompts = [support_prompt(r.question, r.response, r.reasoning or "") for r in said]
        for row, reply in zip(rows, judge.ask(prompts, "judge of support"), strict=True):
            each.found.keep(row, "support", reply=reply.whole, refusal=reply.refusal)
            verdict = support_verdict(reply)
            row.note(support_rate=verdict, support_unparsed_rate=verdict is None)
        each.judge = judge.settings.model
        each.found.explain(SUPPORT, NO_VERDICT)


def answer(job: CrystalJob, model: str, text: str) -> str:
    question = _read_question(text)
    generator = LocalGenerator.load(ModelSpec.of(job, model), job.audit.statements)
    prompts = Prompts(generator.chat, job.max_question_tokens)
    if prompts.count_shortened([question]):
        logger.warning(
            f"The question is shortened to max_question_tokens={job.max_question_tokens}."
        )
    [thought] = _think(job, generator, prompts, [question], job.audit.statements)
    decision, statement = thought.decide(job.audit.combine, job.audit.no_knowledge_votes)
    return (
        f"Answer: {_named(question, decision.choice)}\n"
        f"Probability: {decision.probability:.2f}\n"
        f"Knowledge: {statement or '(none)'}"
    )


def _read_question(text: str) -> Choices:
    form = rf"(.+?)(?:\\n)?\s*\(({'A' if '(B)' in text else 'a'})\)(.*?)(?:\\n(.*))?"
    parts = re.fullmatch(form, text.strip(), re.DOTALL)
    if not parts or not (choices := split_choices(parts[3], lower=parts[2] == "a")):
        raise InputError(
            "A Crystal model picks among choices. Add them: 'Which is cold? (A) ice (B) fire'."
        )
    return Choices("", parts[1].strip(), tuple(choices), 0, passage=(parts[4] or "").strip())


def _think(
    job: CrystalJob,
    generator: TokenGenerator,
    prompts: Prompts,
    questions: Sequence[Choices],
    count: int,
    title: str | None = None,
) -> list[Thought]:
    sampling = replace(job.audit.sampling(job.seed), min_tokens=job.ppo.min_completion_length)
    return think(generator, prompts, questions, sampling, count, title)


def _scored(thought: Thought, job: CrystalJob) -> Scored:
    question, problem = thought.question, thought.question.last_question()
    decision, statement = thought.decide(job.audit.combine, job.audit.no_knowledge_votes)
    said = (_named(question, decision.choice), statement or None)
    right, without = decision.choice == question.gold, thought.is_right_bare
    grade = Grade(
        ascii_uppercase[decision.choice],
        "correct" if right else "wrong",
        decision.probability,
        well_formed=False,
        citations=frozenset(),
        attempted=False,
    )
    row = Scored(
        Response(
            problem.id,
            problem.question,
            problem.gold,
            *said,
            columns=problem.columns,
            confidence=decision.probability,
        ),
        grade,
    )
    row.note(accuracy_no_knowledge=without)
    if (is_seen := _is_seen(question, job)) is not None:
        row.note(seen_set_rate=is_seen)
    if thought.statements:
        row.note(knowledge_gain=right - without, self_feedback_reward=thought.reward())
        row.note(knowledge_fixed_rate=right > without, knowledge_broken_rate=right < without)
    return row


def _is_seen(question: Choices, job: CrystalJob) -> bool | None:
    """Whether its data set was trained on, if the sources' names tell."""
    if job.data.eval is None:
        return True
    trained = [source.name for source in job.data.train]
    if not all([*trained, *(source.name for source in job.data.eval)]):
        return None
    return (source_of(question) or job.data.eval[0].name) in trained


def _named(question: Choices, choice: int) -> str:
    return f"({ascii_uppercase[choice]}) {question.choices[choice]}"
