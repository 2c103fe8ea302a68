"""The `traces` stage's result, and its file."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from refine_core.context import Context, Summary
from refine_core.data.records import Conversation, Id, Problem
from refine_core.errors import InputError, RefineError
from refine_core.storage.files import read_jsonl, write_jsonl

logger = logging.getLogger(__name__)

_FILE = "traces.jsonl"
HintUse = Literal["relied", "agreed", "set aside"]


@dataclass(frozen=True)
class Trace:
    """One for each traced problem, dropped or not."""

    id: Id
    question: str
    """As it is trained on, with any hint."""
    gold: str | None
    response: str
    dropped: str | None = None
    """Why it is not trained on."""
    hard: bool = False
    """Whether the teacher got it wrong, or the student more likely than not does."""
    score: int | None = None
    original_score: int | None = None
    """The teacher's own, before debiasing. Its review text goes with this one."""
    chance: float | None = None
    """The student's measured chance of being right."""
    hint: HintUse | None = None
    """What it says that it did with the hint in its question."""


def conversation(problem: Problem, reply: str) -> Conversation:
    turns = (*problem.turns, {"role": "assistant", "content": reply})
    return Conversation(problem.id, turns, problem.gold)


def write_traces(traces: Sequence[Trace], context: Context[Any]) -> Summary:
    if not context.ranks.leads:
        return {}
    path = context.folder / _FILE
    write_jsonl(path, map(asdict, traces))
    dropped = Counter(trace.dropped for trace in traces if trace.dropped)
    kept = len(traces) - dropped.total()
    reasons = "".join(f", {count} dropped ({reason})" for reason, count in dropped.most_common())
    logger.info(f"traces: {kept} of {len(traces)} kept{reasons}")
    if not kept:
        context.workspace.push([path])
        stored = context.workspace.store.uri(f"{context.stage}/{_FILE}")
        raise RefineError(
            f"No trace is fit to train on; {stored} shows each with its reason. Use a stronger "
            "teacher, raise its token limits, or check the gold answers, and give --redo traces."
        )
    scores = Counter(trace.score for trace in traces if not trace.dropped)
    return {
        "kept": kept,
        "dropped": dict(dropped),
        "hard": sum(trace.hard for trace in traces),
        "hinted": dict(Counter(trace.hint for trace in traces if trace.hint)),
        "scores": [scores[score] for score in range(11)],
    }


def read_traces(context: Context[Any]) -> list[Trace]:
    path = context.result_of("traces", _FILE)
    try:
        return [Trace(**row) for row in read_jsonl(path)]
    except (OSError, ValueError, TypeError):
        stored = context.workspace.store.uri(f"{context.folder_of('traces')}/{_FILE}")
        raise InputError(f"{stored} is missing or damaged. Use --redo traces.") from None
