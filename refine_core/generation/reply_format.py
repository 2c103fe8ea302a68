"""What a chat template writes around an assistant's reply, found by rendering made-up turns.

Data, rewards and graders hold reasoning as a leading `<think>` block. A model may have another
form, such as gpt-oss's channels or Mistral's `[THINK]`, and this translates between the two.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from refine_core.data.records import Message, unmarked
from refine_core.errors import InputError, excerpt
from refine_core.generation.generator import split_reasoning
from refine_core.grading.reasoning import with_think_tags

Render = Callable[[Sequence[Message], bool], str]
"""From turns, and whether to add the generation prompt, to text."""

QUESTION: Message = {"role": "user", "content": "QUESTIONGOESHERE"}
ANSWER: Message = {"role": "assistant", "content": "ANSWERGOESHERE"}
THINK_PREFILL = re.compile(r"(?:<think>\s*(?:</think>\s*)?|</think>\s*)\Z")

_ESCAPABLE = 'A "line"\nand another'
_REASONING = "REASONINGGOESHERE"
_OPEN_THINK = re.compile(r"<think>\s*\Z")
_EMPTY_THINK = re.compile(r"\A\s*<think>\s*</think>\s*")
_THINK_MARKS = "<think>\n", "\n</think>\n\n"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "content")
_FIX = "Set chat_template to `chatml`, or to a template that"


@dataclass(frozen=True)
class ReplyFormat:
    """`opening` and `marks` are counted from the generation prompt without its `prefill`."""

    opening: str = ""
    """Before an answer that has no reasoning."""
    marks: tuple[str, str] | None = None
    """Before the reasoning, and between it and the answer. None leaves a think block as it is."""
    closing: str = ""
    """Between the answer and the end token."""
    prefill: str = ""
    """The end of the generation prompt, if that opens the reasoning or skips it."""
    reasoning_key: str | None = None
    """Where the template wants a turn's reasoning, if it cannot take a think block."""
    hides_marks: bool = False
    """Whether the template names marks for reasoning, but writes none in a finished turn."""
    empty_think: str | None = None
    """For a template that writes think blocks itself: what it puts before a bare answer."""
    trims: bool = False
    """Whether the template drops the spaces around a reply."""
    fault: str | None = None
    """Why no reply can be trained in this format, with the fix."""

    @classmethod
    def of(cls, template: str, render: Render, end_token: str) -> Self:
        def after_question(*reply: Message) -> str:
            return render([QUESTION, *reply], not reply).rpartition(QUESTION["content"])[2]

        prompt = after_question()
        head, found, ending = after_question(ANSWER).partition(ANSWER["content"])
        if not found or _ESCAPABLE not in after_question(ANSWER | {"content": _ESCAPABLE}):
            return cls(fault=f"it does not write out a reply as it is given. {_FIX} does.")
        bare = THINK_PREFILL.sub("", prompt)
        if not head.startswith(bare):
            bare = THINK_PREFILL.sub("", head)
        if not prompt.startswith(bare):
            cause = f"it asks for a reply with {excerpt(prompt)}, but puts {excerpt(head)} before"
            return cls(fault=f"{cause} a finished one. {_FIX} writes both alike.")
        opening, prefill = head.removeprefix(bare), prompt.removeprefix(bare)
        closing = ending.partition(end_token)[0] if end_token in ending else ""
        key, marks = _find_marks(lambda turn: after_question(turn).removeprefix(bare))
        spaced = after_question(ANSWER | {"content": f" {ANSWER['content']}\n"})
        plain = cls(closing=closing, reasoning_key=key, trims=spaced == after_question(ANSWER))
        if marks == _THINK_MARKS:
            return replace(plain, empty_think=opening)
        if not marks:
            hides_marks = "<think>" not in template and "<think>" in with_think_tags(template)
            return replace(
                plain, opening="" if "think>" in opening else opening, hides_marks=hides_marks
            )
        is_thought = THINK_PREFILL.search(prefill) or prefill.startswith(marks[0].rstrip())
        return replace(plain, opening=opening, marks=marks, prefill=prefill if is_thought else "")

    def turn(self, message: Message) -> Message:
        """The message as the template takes it."""
        if self.reasoning_key and message["role"] == "assistant":
            answer, reasoning = split_reasoning(message["content"])
            if reasoning:
                return unmarked(message) | _reasoned(self.reasoning_key, reasoning, answer)
        return unmarked(message)

    def write(self, prompt: str, reply: str) -> tuple[str, str]:
        """Return the prompt that the reply would get, and its text up to the end token."""
        if self.fault:
            raise InputError(f"chat_template: {self.fault}")
        if self.hides_marks and _needs_marks(prompt, reply):
            raise InputError(
                "chat_template: it has marks of its own for reasoning, but writes none in a "
                "finished turn, so their form is unknown. Write them into the data's replies, in "
                "place of any think block, or set chat_template to `chatml`."
            )
        reply = reply.strip() if self.trims else reply
        if self.empty_think is not None:
            answer, reasoning = split_reasoning(_EMPTY_THINK.sub("", reply))
            given = found[0] if (found := THINK_PREFILL.search(prompt)) else ""
            if reasoning:
                reply = _think_block(reasoning, answer)
            elif "think>" not in answer and self.empty_think.startswith(given):
                return prompt, self.empty_think.removeprefix(given) + answer + self.closing
        if not self.marks:
            prompt, text = _join(prompt, reply.removeprefix(self.opening))
            return prompt, self._lead(prompt) + text + self.closing
        if self.marks[0].strip():  # The data may have the model's own marks already.
            reply = self.read("", reply)
        answer, reasoning = split_reasoning(_EMPTY_THINK.sub("", reply))
        if reasoning:
            bare = prompt.removesuffix(self.prefill)
            whole = bare + self.marks[0] + reasoning + self.marks[1] + answer
            prompt = prompt if whole.startswith(prompt) else bare
            return prompt, whole.removeprefix(prompt) + self.closing
        lead = self._lead(prompt)
        is_trace = "</think>" in answer and "</think>" in lead  # It has its own think block.
        return prompt, ("" if is_trace else lead) + answer + self.closing

    def begin(self, prompt: str, begun: str) -> str:
        """The text after which the model goes on with a reply that is `begun`."""
        if not begun.startswith("<think>"):
            return prompt + self._lead(prompt) + begun
        bare = THINK_PREFILL.sub("", prompt.removesuffix(self.prefill))
        if not self.marks:
            return bare + self._lead(bare) + begun
        reasoning, closed, answer = begun.removeprefix("<think>").lstrip().partition("</think>")
        rest = reasoning.rstrip() + self.marks[1] + answer.lstrip() if closed else reasoning
        return bare + self.marks[0] + rest

    def read(self, prompt: str, text: str) -> str:
        """The reply in what the model wrote, with any reasoning as a think block."""
        text = text.removesuffix(self.closing)
        if not self.marks:
            opened = _OPEN_THINK.search(prompt)
            return opened[0] + text if opened else text.removeprefix(self.opening)
        whole = self.prefill + text if prompt.endswith(self.prefill) else text
        start, end = (mark.strip() for mark in self.marks)
        # Some tokenizers drop the space that a text starts with.
        opening, stripped = self.opening.lstrip(), whole.lstrip()
        if opening and stripped.startswith(opening) and not start.startswith(opening):
            return stripped.removeprefix(opening)
        if not stripped.startswith(start):
            return whole.removeprefix(self.opening)
        reasoning, closed, answer = stripped.removeprefix(start).partition(end)
        if not closed:
            return f"<think>\n{reasoning.lstrip()}"
        return _think_block(reasoning.strip(), answer.lstrip())

    def read_rest(self, text: str) -> str:
        """As `read`, for what the model added to a reply that was begun."""
        text = text.removesuffix(self.closing)
        return text.replace(self.marks[1].strip(), _THINK_MARKS[1], 1) if self.marks else text

    def _lead(self, prompt: str) -> str:
        """What stands between this prompt and an answer that has no reasoning."""
        found = THINK_PREFILL.search(prompt)
        given = found[0] if found else self.prefill if prompt.endswith(self.prefill) else ""
        if self.opening.startswith(given):
            return self.opening.removeprefix(given)
        return self.marks[1] if self.marks and self.marks[1].strip() not in given else ""


def _find_marks(render: Callable[[Message], str]) -> tuple[str | None, tuple[str, str] | None]:
    """Return the `reasoning_key` and the `marks`."""
    answer = ANSWER["content"]
    for key in _REASONING_KEYS:
        try:
            text = render(_reasoned(key, _REASONING, answer))
        except InputError:  # Most templates take no list as content.
            continue
        start, _, rest = text.partition(_REASONING)
        end, found, _ = rest.partition(answer)
        if found and end.strip() and "type" not in start:  # Others write the list out as it is.
            is_parsed = render(ANSWER | {"content": _think_block(_REASONING, answer)}) == text
            return None if is_parsed else key, (start, end)
    return None, None


def _needs_marks(prompt: str, reply: str) -> bool:
    """Whether the reply has a think block, or leaves the prompt's reasoning open."""
    is_open = _OPEN_THINK.search(with_think_tags(prompt))
    return bool(split_reasoning(reply)[1] or (is_open and "</think>" not in with_think_tags(reply)))


def _reasoned(key: str, reasoning: str, answer: str) -> Message:
    if key != "content":
        return {"role": "assistant", "content": answer, key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]
    return {"role": "assistant", "content": parts}


def _think_block(reasoning: str, answer: str) -> str:
    return _THINK_MARKS[0] + reasoning + _THINK_MARKS[1] + answer if reasoning else answer


def _join(prompt: str, reply: str) -> tuple[str, str]:
    """Fit a reply to its prompt, so that the two hold exactly one think block between them."""
    thinks = "</think>" in reply
    if _OPEN_THINK.search(prompt):
        if thinks:
            return prompt, reply.lstrip().removeprefix("<think>").lstrip("\n")
        return prompt, f"</think>\n\n{reply}"
    if thinks and "<think>" not in reply:
        reply = f"<think>\n{reply}"
    return THINK_PREFILL.sub("", prompt) if thinks else prompt, reply
