"""Silver knowledge: a teacher's statements, or the data's own."""

import logging
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from refine_core.context import Context, Summary
from refine_core.data.records import Choices, Message
from refine_core.data.sources import source_of
from refine_core.errors import InputError, RefineError
from refine_core.generation.generator import Generator, Sampling
from refine_core.methods.crystal.settings import CrystalJob, Example
from refine_core.storage.files import read_jsonl, write_jsonl

logger = logging.getLogger(__name__)

_FILE = "knowledge.jsonl"
_REQUESTS_AT_ONCE = 20_000
_TASK = (
    "For each question, write one short, general fact that would help someone to pick the right "
    "choice. Do not name a letter, and write nothing else."
)
_PAIRS = {
    "What keeps soup warm longest? (A) a flask (B) a sieve (C) a plate": (
        "A vacuum between two walls lets very little heat through."
    ),
    "Where would you look for a spare tyre? (A) a pantry (B) a car's boot (C) a wallet": (
        "Drivers carry a spare tyre in the back of the vehicle."
    ),
    "Noor stayed up all night. How does she feel at noon? (A) rested (B) sleepy (C) taller": (
        "People who miss a night's sleep are tired the next day."
    ),
    "Moss grows best on rocks that are (A) hot (B) polished (C) damp (D) buried": (
        "Moss has no roots, and takes in water through its leaves."
    ),
    "To loosen a stuck jar lid, you can (A) warm the lid (B) paint the lid": (
        "Metal expands more than glass does when it is heated."
    ),
}
_EXAMPLES = [Example(question=question, knowledge=fact) for question, fact in _PAIRS.items()]
_LABEL = re.compile(r"\Aknowledge:\s*", re.IGNORECASE)


def ask_teacher(
    teacher: Generator, questions: Sequence[Choices], job: CrystalJob
) -> list[Sequence[str]]:
    """A reply counts up to its first line break. Empty ones are dropped, and repeats stay."""
    own, refused = job.knowledge, 0
    size = max(1, _REQUESTS_AT_ONCE // own.samples)
    found: list[Sequence[str]] = []
    for start in range(0, len(questions), size):
        part = questions[start : start + size]
        prompts = [prompt for question in part for prompt in [_prompt(question, job)] * own.samples]
        seed = job.seed + start
        how = Sampling(own.max_tokens, own.temperature, own.top_p, seed, False, skip_refused=True)
        title = f"statements for questions {start + 1} to {start + len(part)} of {len(questions)}"
        replies = teacher.generate(prompts, how, title)
        if all(reply.refusal for reply in replies) and not any(found):
            raise InputError(f"The teacher refused every prompt. {replies[0].refusal}")
        refused += sum(bool(reply.refusal) for reply in replies)
        # A think block that never closed holds no statement.
        texts = ("" if "<think>" in reply.text else reply.text.strip() for reply in replies)
        lines = [" ".join(_LABEL.sub("", text).partition("\n")[0].split()) for text in texts]
        found += [
            [*filter(None, lines[i : i + own.samples])] for i in range(0, len(lines), own.samples)
        ]
    if empty := own.samples * len(questions) - sum(map(len, found)):
        logger.warning(
            f"knowledge: {empty} replies hold no statement; the teacher refused {refused} of them."
        )
    return found


def _prompt(question: Choices, job: CrystalJob) -> list[Message]:
    """The teacher never sees the gold."""
    source = source_of(question) or job.data.train[0].name
    examples = [each for each in job.knowledge.examples if each.source in (None, source)]
    listed = (f"({a}) {text}" for a, text in zip(ascii_uppercase, question.choices, strict=False))
    asked = " ".join(filter(None, (question.passage, question.question, *listed)))
    shown = (f"Input: {e.question}\nKnowledge: {e.knowledge}" for e in examples or _EXAMPLES)
    return [
        {"role": "user", "content": "\n\n".join([_TASK, *shown, f"Input: {asked}\nKnowledge:"])}
    ]


def write_knowledge(
    context: Context[Any], questions: Sequence[Choices], statements: Sequence[Sequence[str]]
) -> Summary:
    if not any(statements):
        raise RefineError(
            "The teacher gave no statement at all. Raise knowledge.max_tokens or use another "
            "teacher, and give --redo knowledge."
        )
    if context.ranks.leads:
        rows = (
            {"id": q.id, "question": q.question, "knowledge": own}
            for q, own in zip(questions, statements, strict=True)
        )
        write_jsonl(context.folder / _FILE, rows)
    total, lacking = sum(map(len, statements)), sum(not own for own in statements)
    logger.info(f"knowledge: {total} statements for {len(questions)} questions")
    if lacking:
        logger.warning(
            f"knowledge: {lacking} questions have no statement, and are answered without one."
        )
    return {"questions": len(questions), "statements": total, "without_statement": lacking}


def read_silver(context: Context[Any]) -> dict[str, list[str]]:
    """By the question's id."""
    try:
        rows = read_jsonl(context.result_of("knowledge", _FILE))
        return {str(row["id"]): list(row["knowledge"]) for row in rows}
    except (OSError, ValueError, TypeError, KeyError):
        stored = context.workspace.store.uri(f"{context.folder_of('knowledge')}/{_FILE}")
        raise InputError(f"{stored} is missing or damaged. Use --redo knowledge.") from None
