"""A response's reasoning, as steps that can be cut or changed."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from refine_core.grading import trace

# A line's end or a sentence's, but not the dot after the number of a list's item.
_STEP_END = re.compile(r"\n\s*|(?<!^\d\.)(?<!^\d\d\.)(?<=[.!?]) +(?=[A-Z])", re.MULTILINE)
_THINK_TAG = re.compile("</?think>")
_ANSWER = "The answer is \\boxed{"


@dataclass(frozen=True)
class Reasoning:
    opening: str
    """The response up to its reasoning."""
    steps: tuple[str, ...]
    closing: str
    """What ends the reasoning, and opens the box of the answer."""

    def shown(self, body: str) -> str:
        """As plain text, since a chat template may drop the think block of an earlier turn."""
        return (_THINK_TAG.sub("", self.opening) + body).strip()


def read_reasoning(text: str) -> Reasoning | None:
    """The think block, or else all of a reply that has more steps than the one that answers."""
    before, closed, reply = text.partition("</think>")
    opening, opened, body = before.partition("<think>")
    if not closed and (opened or trace.is_trace(text)):
        return None
    if closed and trace.is_trace(text):
        found = Reasoning(opening + opened, _steps(body), "</think>\n\n<final_answer>\\boxed{")
    elif closed and not (body if opened else before).strip():
        rest = read_reasoning(_THINK_TAG.sub("", reply))
        return rest and replace(rest, opening="<think>\n\n</think>\n\n")
    elif closed:
        steps = _steps(body if opened else before)
        found = Reasoning("<think>\n", steps, f"\n</think>\n\n{_ANSWER}")
    else:
        found = Reasoning("", _steps(trace.CONFIDENCE.sub("", text)), f"\n\n{_ANSWER}")
    return found if len(found.steps) > (0 if closed else 1) else None


def _steps(body: str) -> tuple[str, ...]:
    """Each keeps the space after it, so that they join to the body again."""
    body = body.strip()
    ends = [0, *(match.end() for match in _STEP_END.finditer(body)), len(body)]
    return tuple(filter(None, (body[start:end] for start, end in pairwise(ends))))
