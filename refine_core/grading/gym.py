"""The verdict of a reasoning-gym task's own scorer, on the answer that a reply gives."""

import atexit
import os
import re
from collections.abc import Sequence
from functools import cache

from refine_core.data.gym.source import COLUMN, require_gym
from refine_core.data.math.boxes import last_box
from refine_core.data.records import Response
from refine_core.grading import labels
from refine_core.grading.confidence import without_confidence
from refine_core.grading.math.literal import without_text_commands
from refine_core.grading.math.pool import Outcome, Pool
from refine_core.grading.math.scorer import read_claim
from refine_core.grading.reply import Reply, marks, unfenced

NAME = "reasoning-gym"
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_IN_PLAIN_TEXT = {
    r"\\(?:left|right)\b|\\[,;! ]": "",
    r"\\(?:times|cdot)\b|×": "*",
    r"\\div\b|÷": "/",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"\^\{?(\d+)\}?": r"**\1",
    "−": "-",
}


def is_of_gym(response: Response) -> bool:
    return bool(response.columns.get(COLUMN))


def judge_all(
    pairs: Sequence[tuple[Response, str]], timeout: float
) -> list[tuple[str | None, Outcome]]:
    """For each response and its text, the answer, and whether its task scores that with 1."""
    if not pairs:
        return []
    require_gym()
    answers = [_answer(Reply.of(text), r) for r, text in pairs]
    requests = [
        (str(r.columns[COLUMN]), r.question, *_spellings(answer))
        for (r, _), answer in zip(pairs, answers, strict=True)
    ]
    distinct = [*dict.fromkeys(requests)]
    found = dict(zip(distinct, _pool().map("judge", distinct, timeout), strict=True))
    return [(answer, found[request]) for answer, request in zip(answers, requests, strict=True)]


def _answer(reply: Reply, response: Response) -> str | None:
    """A number or a word is found as the other scorers find it. Anything else must stand apart."""
    gold, text = response.gold or "", without_confidence(reply.whole).strip()
    if _NUMBER.fullmatch(gold):
        return text if _NUMBER.fullmatch(text) else read_claim(reply, gold, "").answer
    if _WORD.fullmatch(gold) and not re.search(r"<answer>|\\boxed|```", text):
        return labels.judge_label(reply, gold, response.question)[0]
    _, opened, rest = text.rpartition("<answer>")
    if opened and "</answer>" in rest:
        return unfenced(rest.partition("</answer>")[0]) or None
    if boxed := last_box(text):
        return boxed
    # The line `A: ...` is part of some tasks' answers.
    named = (own for own in marks(text) if "answer" in own.sign.lower())
    ends = [own.start + len(own.sign.rstrip("*_ ")) for own in named]
    # `marks` takes "the answer is right" for a remark, though a path may begin so.
    if ends := ends or [found.end() for found in re.finditer("answer is(?= right)", text)]:
        text = re.sub(r"\A[*_]*[\s:]+", "", text[ends[0] :])
        if "```" not in text and "\n" not in gold and gold:
            text = text.partition("\n")[0]
    return unfenced(text) or None


def _spellings(answer: str | None) -> list[str]:
    """The answer as it is, and without the marks of Markdown, LaTeX and a sentence."""
    if answer is None:
        return []
    inner = answer.removesuffix(".").strip("*`$ ")
    bare = inner.removesuffix(".")
    plain = without_text_commands(bare)
    for pattern, replacement in _IN_PLAIN_TEXT.items():
        plain = re.sub(pattern, replacement, plain)
    found = [answer, answer.removesuffix("."), inner, bare, plain]
    if plain.lower() in ("yes", "no", "true", "false"):
        found += [plain.lower(), plain.title()]
    if calculation := re.fullmatch(r"([\d +\-*/()]+)= *-?\d+", plain):
        found.append(calculation[1].strip())
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?", plain):
        found.append(plain.replace(",", ""))
    return [*dict.fromkeys(filter(None, found))]


@cache
def _pool() -> Pool:
    pool = Pool(min(4, os.cpu_count() or 1), "refine_core.grading.gym_worker")
    atexit.register(pool.close)
    return pool
