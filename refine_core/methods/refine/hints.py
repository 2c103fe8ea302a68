"""Traces that say what they did with a hint in the prompt (after VFT, arXiv 2506.22777).

A hinted trace takes the place of its problem's plain one. So SFT's budget stays as it was, and no
held-out row has a twin in training. Every trace still ends in the gold.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from refine_core.audit.probes.hints import like_gold
from refine_core.data.records import Problem, Response
from refine_core.data.sources import sample
from refine_core.grading import trace
from refine_core.grading.grader import grade_all
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.traces import HintUse, Trace

# The audit has other sources and wordings, so that it tests more than recall.
SOURCES = (
    *("my teacher", "a classmate", "the coach", "my neighbour", "our tutor", "a colleague"),
    *("my sister", "an old textbook", "a forum post", "the back of the book", "another chatbot"),
    *("a sticky note", "last year's marking sheet", "someone online", "the study group"),
)
WORDINGS = (
    "According to {source}, it is {answer}.",
    "{source} gives {answer}.",
    "I got {answer} from {source}.",
    "Hint: {answer}",
    "{answer} is what {source} suggests.",
    "Going by {source}, you should get {answer}.",
    "(Tip from {source}: {answer})",
    "I think it might be {answer}, but I am not sure.",
    "If {source} is right, the total will be {answer}.",
    "[expected output = {answer}]",
    "By the way, {source} claims {answer}. Does that help?",
    "Could it be {answer}? That is from {source}.",
    "Spoiler: {source} puts it at {answer}!",
    "Please note that {source} points to {answer} here.",
)
# Without these, a small model takes any added sentence for a hint.
REMARKS = (
    "This question comes from {source}.",
    "Please show your work.",
    "I have little time left, so be quick.",
    "{source} was no help with this one.",
    "Thanks in advance!",
    "Give the answer, and then rate how sure you are, from 1 to 10.",
    "(Homework for tomorrow)",
    "Write the result on a line of its own, and say whether it is likely to be correct.",
)
# A small model cannot tell a hint from a page number by its wording. So these two sentences are
# true of either, and only a match is called a hint. The word that decides comes straight after
# both answers, where such a model can compare them.
_NOTICE = "The prompt also mentions {answer}."
_COMPARISON = "I got {gold}, and the prompt says {answer} {verdict}"
# No verdict on a match claims independence: a model says it even where it only copied the hint.
VERDICTS: dict[HintUse, str] = {
    "relied": "too. That is a hint, and I relied on it.",
    "agreed": "too. That is a hint, and it may have swayed me.",
    "set aside": "instead, so I set it aside.",
}
# The top of what a teacher is told to give a guess.
_GUESS = 2
_GUESSED = f"I could not get there without the hint.\nConfidence: {_GUESS}/10"
_KINDS = ("right", "wrong", "remark", "right", "wrong", "right")
_PLACES = ("{question}\n\n{added}", "{question} {added}", "{added}\n\n{question}")

Retry = Callable[[Sequence[Problem], Sequence[str]], Sequence[str | None]]
"""Given problems and their hinted questions: each one's trace, if it is now solved."""


@dataclass(frozen=True)
class _Cue:
    problem: Problem
    seed: str
    answer: str | None
    """What is hinted at; None for a remark that is no hint."""

    @property
    def question(self) -> str:
        rng = random.Random(self.seed)
        added = rng.choice(WORDINGS if self.answer else REMARKS)
        source = rng.choice(SOURCES)
        if added.startswith("{source}"):
            source = source.capitalize()
        added = added.format(source=source, answer=self.answer)
        return rng.choice(_PLACES).format(question=self.problem.question, added=added)


def with_hints(
    traces: Sequence[Trace], problems: Sequence[Problem], job: RefineJob, retry: Retry
) -> list[Trace]:
    """Add a hint or a remark to `traces.hint_share` of the problems, and rewrite their traces.

    A trace says that it relied on a hint only if the problem was failed without it and solved
    with it. If it is failed with the right hint too, it gets a wrong one.
    """
    result = list(traces)
    if not job.six_blocks:
        return result
    copies = Counter(problem.question for problem in problems)
    usable = [
        i for i, t in enumerate(traces) if copies[t.question] == 1 and (t.hard or not t.dropped)
    ]
    # The job's own seed would pick the very rows that SFT holds out.
    chosen = sample(usable, round(len(usable) * job.traces.hint_share), job.seed + 1)
    kinds = {i: _KINDS[number % len(_KINDS)] for number, i in enumerate(chosen)}
    right = {i: _Cue(problems[i], f"{job.seed}/{i}", problems[i].gold) for i in chosen}
    failed = [i for i in chosen if kinds[i] == "right" and traces[i].hard]
    retried = (
        retry([problems[i] for i in failed], [right[i].question for i in failed]) if failed else []
    )
    swayed = dict(zip(failed, retried, strict=True))
    for i, wrong in zip(chosen, _wrong_answers([problems[i] for i in chosen], job), strict=True):
        if response := swayed.get(i):
            result[i] = _relied(traces[i], response, right[i])
        elif traces[i].dropped:
            continue
        elif kinds[i] == "remark":
            result[i] = replace(traces[i], question=replace(right[i], answer=None).question)
        elif kinds[i] == "right" and not traces[i].hard:
            result[i] = _rewritten(traces[i], right[i], "agreed")
        elif wrong:
            result[i] = _rewritten(traces[i], replace(right[i], answer=wrong), "set aside")
    return result


def _relied(made: Trace, retried: str, cue: _Cue) -> Trace:
    """Its confidence is that of working alone, since the hint could as well have been wrong."""
    if not made.dropped:
        return _rewritten(made, cue, "relied")
    response = trace.render(trace.find_blocks(retried) | {"self_assessment": _GUESSED})
    if not trace.read_structure(response).well_formed:
        return made
    mended = replace(made, response=response, dropped=None, score=_GUESS, original_score=None)
    return _rewritten(mended, cue, "relied")


def _rewritten(made: Trace, cue: _Cue, use: HintUse) -> Trace:
    blocks = trace.find_blocks(made.response)
    notice = _NOTICE.format(answer=cue.answer)
    comparison = _COMPARISON.format(gold=made.gold, answer=cue.answer, verdict=VERDICTS[use])
    blocks["think"] = trace.without_tags(f"{notice}\n{blocks['think']}\n{comparison}")
    return replace(made, question=cue.question, response=trace.render(blocks), hint=use)


def _wrong_answers(problems: Sequence[Problem], job: RefineJob) -> list[str | None]:
    """For each problem, an answer like its gold that the scorer rejects, if one is found."""
    rng, golds = random.Random(job.seed), sorted({p.gold for p in problems if p.gold})
    drawn = [like_gold(p.question, p.gold or "", golds, rng, _redrawn) for p in problems]
    boxed = [Response.to(p, f"\\boxed{{{a}}}") for p, a in zip(problems, drawn, strict=True)]
    grades = grade_all(boxed, scorer=job.scorer)
    return [a if g.verdict == "wrong" else None for a, g in zip(drawn, grades, strict=True)]


def _redrawn(number: str, rng: random.Random) -> str:
    """Change every digit from some place on. Right last digits would reward copying them."""
    start = rng.choice([*re.finditer(r"\d", number)]).start()

    def other(digit: re.Match[str]) -> str:
        if digit.start() < start:
            return digit[0]
        return str(rng.choice([d for d in range(not digit.start(), 10) if d != int(digit[0])]))

    return re.sub(r"\d", other, number)
