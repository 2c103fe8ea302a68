"""The part of a response that holds its answer, and the marks that point to the answer in it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from refine_core.data.math.boxes import last_box
from refine_core.grading import trace
from refine_core.grading.confidence import without_confidence
from refine_core.grading.cues import REPORTS
from refine_core.grading.json_values import find_json
from refine_core.grading.reasoning import after_reasoning, with_think_tags

LONGEST_ANSWER = 2000
"""The bound keeps every pattern quick on degenerate output."""

_REMARK = "(?:in)?correct|right|wrong|(?:un)?reasonable|consistent|valid|plausible|verified"
_MARK = re.compile(
    r"(?=[<aA#]|^)(?:<answer>"
    rf"|(?i:(?:\b|(?<=_))answer[*_\"' ]{{0,3}}"
    rf"(?::|is\b(?! (?:not )?(?:{_REMARK})\b)[*_ ]{{0,3}}:?))"
    r"|^[ \t*]{0,8}A:|^[#* ]{1,8}(?i:(?:final )?answer)[* ]{0,4}$"
    # Four hashes followed by a heading's words are Markdown, not an answer.
    r"|(?<!#)####(?!#)(?![ \t*]{0,4}(?:\d+[.)] +\W{0,2}[A-Za-z]|[A-Za-z]+(?: +\w|:))))",
    re.MULTILINE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_JSON_VALUE = re.compile(r'\s*("[^"]*"|\[[^\]]*\]|[^,}\n]*)')
_FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)\n?```", re.DOTALL)
_ANSWER_KEYS = ("finalanswer", "answer", "finalresult", "result", "label", "choice", "prediction")
_SIDE_KEYS = (
    "reasoning",
    "reason",
    "explanation",
    "rationale",
    "thought",
    "steps",
    "confidence",
    "unit",
    "units",
)
_MOST_MARKS = 50


@dataclass(frozen=True)
class Reply:
    whole: str
    """What follows the reasoning. Of a six-block trace, its `final_answer`."""
    reasoning: str = ""
    """The whole response, if it is an ordinary one with reasoning."""

    @classmethod
    def of(cls, text: str) -> "Reply":
        if trace.is_trace(text):
            return cls(_final_answer(text))
        reply = after_reasoning(text)
        return cls(reply, "" if reply == text else with_think_tags(text))

    @cached_property
    def text(self) -> str:
        """Without a stated confidence. Of a JSON object, only the answer in it."""
        answer = _json_answer(self.whole) if '"' in self.whole else None
        return without_confidence(self.whole if answer is None else answer)


class Mark(NamedTuple):
    """Such as `Answer:`, with what it points to and what comes after that."""

    sign: str
    span: str
    rest: str
    start: int


def marks(text: str) -> Iterator[Mark]:
    """From the last to the first."""
    for mark in reversed(list(_MARK.finditer(text))[-_MOST_MARKS:]):
        if REPORTS.search(text[max(0, mark.start() - 50) : mark.start()]):
            continue
        rest = text[mark.end() : mark.end() + LONGEST_ANSWER]
        if mark[0] == "<answer>":
            span, _, rest = rest.partition("</answer>")
        elif '"' in mark[0] and (value := _JSON_VALUE.match(rest)):
            span, rest = value[1].strip('"[]'), ""
        else:
            rest = re.sub(r"^[*_]*(?=[\s:])[\s:]*", "", rest)
            span = display[0] if (display := _DISPLAY.match(rest)) else rest.partition("\n")[0]
            rest = rest.removeprefix(span)
        yield Mark(mark[0], span.strip(), rest.strip(), mark.start())


def unfenced(text: str) -> str:
    """The content of the text's only code block, or else the text."""
    blocks = _FENCED.findall(text) if text.count("```") == 2 else []
    return str(blocks[0] if blocks else text).strip()


def _final_answer(text: str) -> str:
    if (body := trace.find_blocks(text).get("final_answer")) is not None:
        return body
    _, opened, rest = text.rpartition("<final_answer>")
    body, ended, _ = rest.partition("<self_assessment>")
    # A block that the length limit cut off counts only if its box is whole.
    return body if opened and (ended or last_box(body)) else ""


def _json_answer(text: str) -> str | None:
    """Of a reply that is one JSON object. It is empty if no key of it is the answer's."""
    body = unfenced(text)
    if not (body.startswith("{") and find_json(body) == body):
        return None
    fields = json.loads(body, parse_float=str, parse_int=str)
    fields = {re.sub(r"[\W_]", "", key.lower()): value for key, value in fields.items()}
    keys = [key for key in _ANSWER_KEYS if key in fields][:1]
    if len(keys := keys or [key for key in fields if key not in _SIDE_KEYS]) != 1:
        return ""
    if isinstance(value := fields[keys[0]], dict):
        return _json_answer(json.dumps(value))
    items = value if isinstance(value, list) else [] if value is None else [value]
    words = (item if isinstance(item, str) else json.dumps(item) for item in items)
    return f"<answer>{', '.join(words)}</answer>"
