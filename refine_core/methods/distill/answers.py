"""The `answers` stage: the teacher answers each prompt once."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from refine_core.context import Context, Summary
from refine_core.data.records import WEIGHT, Conversation, Id, Problem, Response
from refine_core.errors import InputError
from refine_core.generation.generator import Completion, Sampling
from refine_core.grading.grader import Grade, Rules, grade_all
from refine_core.methods.distill.settings import DistillJob
from refine_core.stages.data import Selection
from refine_core.stages.sampling import open_teacher
from refine_core.storage.files import read_jsonl, write_jsonl

logger = logging.getLogger(__name__)

ANSWERS = "answers"
_FILE = "answers.jsonl"
_FIXES = {
    "cut off": "Raise max_completion_length.",
    "refused": "Shorten the prompts, or lower max_completion_length.",
    "empty": "Check the teacher's chat template.",
    "wrong": "Check the golds and the `scorer`, or turn off drop_wrong.",
}


@dataclass(frozen=True)
class Answer:
    id: Id
    question: str
    gold: str | None
    response: str
    fault: str | None
    """Why it may be left out."""


def fault_of(reply: Completion) -> str | None:
    """Why it is no whole answer."""
    if reply.refusal or reply.truncated:
        return "refused" if reply.refusal else "cut off"
    return None if reply.text.strip() else "empty"


def grades_of(
    problems: Sequence[Problem], replies: Sequence[Completion], scorer: str, rules: Rules = "strict"
) -> list[Grade]:
    responses = [
        Response.to(problem, x.text, reasoning=x.reasoning, truncated=x.truncated, fault=x.refusal)
        for problem, x in zip(problems, replies, strict=True)
    ]
    return grade_all(responses, scorer=scorer, rules=rules)


def conversation(problem: Problem, reply: str) -> Conversation:
    """The row's own earlier replies are not the teacher's, and so carry no loss."""
    turns = (x | {WEIGHT: 0} if x["role"] == "assistant" else x for x in problem.turns)
    return Conversation(problem.id, (*turns, {"role": "assistant", "content": reply}), problem.gold)


def write_answers(context: Context[DistillJob], rows: Sequence[Problem]) -> Summary:
    job, how = context.job, context.job.distill
    problems = [*{each.id: each for each in rows}.values()]  # A source's weight repeats its rows.
    sampling = Sampling(
        how.max_completion_length, how.teacher_temperature, seed=job.seed, skip_refused=True
    )
    with open_teacher(context, job.teacher) as teacher:
        replies = teacher.generate(
            [each.prompt for each in problems], sampling, "teacher's answers"
        )
    if all(each.refusal for each in replies):
        raise InputError(f"teacher: it refused every prompt. {replies[0].refusal}")
    if not context.ranks.leads:
        return {}
    grades = grades_of(problems, replies, job.scorer)
    answers = [
        Answer(p.id, p.question, p.gold, x.whole, fault_of(x) or _fault_by(grade))
        for p, x, grade in zip(problems, replies, grades, strict=True)
    ]
    write_jsonl(context.folder / _FILE, map(asdict, answers))
    return {"answers": len(answers), "faults": dict(Counter(x.fault for x in answers if x.fault))}


def _fault_by(grade: Grade) -> str | None:
    return "wrong" if grade.verdict == "wrong" else None


def kept_answers(context: Context[DistillJob], rows: Sequence[Problem]) -> Selection[Conversation]:
    """Those to train on, each as often as its row is there."""
    path = context.result_of(ANSWERS, _FILE)
    try:
        by_id = {line["id"]: Answer(**line) for line in read_jsonl(path)}
        answers = [by_id[row.id] for row in rows]
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(
            f"{path} is missing or damaged. Give --redo with the stage that wrote it."
        ) from None
    taught = (None,) if context.job.distill.drop_wrong else (None, "wrong")
    dropped = Counter(str(each.fault) for each in by_id.values() if each.fault not in taught)
    if dropped:
        listing = ", ".join(f"{count} {fault}" for fault, count in dropped.most_common())
        message = (
            f"{context.stage}: {dropped.total()} of the teacher's {len(by_id)} answers are left "
            f"out ({listing}); {path} shows each."
        )
        fix = _FIXES[dropped.most_common()[0][0]]
        if dropped.total() == len(by_id):
            raise InputError(f"{message} {fix}")
        logger.warning(f"{message} To keep more: {fix[0].lower()}{fix[1:]}")
    pairs = zip(rows, answers, strict=True)
    kept = [conversation(row, each.response) for row, each in pairs if each.fault in taught]
    return Selection(kept, summary={"dropped": dict(dropped)})
