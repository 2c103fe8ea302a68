"""The records that files are read into."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

Message = dict[str, Any]
WEIGHT = "weight"
"""A turn has this key, with a 0, if it is a reply that must carry no loss."""
CALLS = "tool_calls"
"""A reply has this key if it calls tools. Each result is then a turn with the role `tool`."""
ENVIRONMENT_ROW = "environment_row"
"""A column with the hash of a row that an environment reads. Rows with one prompt may differ in
what only the environment sees, and are then different problems."""
Id = str | int


def unmarked(turn: Message) -> Message:
    keys = ("role", "name", "content", CALLS, "tool_call_id")
    return {key: turn[key] for key in keys if key in turn}


def has_tool_turns(turns: Sequence[Message]) -> bool:
    return any(CALLS in turn or turn["role"] == "tool" for turn in turns)


def up_to_question(turns: Sequence[Message]) -> list[Message]:
    """The turns up to the user's last."""
    last = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return [*turns[: last + 1]]


class ToolSchemas(list[dict[str, Any]]):
    """A column that was read as the row's tools. An ignored one stays as the file had it."""


def _tools_among(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return next(([*x] for x in columns.values() if isinstance(x, ToolSchemas)), [])


def transcript(turns: Sequence[Message]) -> list[tuple[str, str]]:
    """Each text, call and result with its label."""
    lines = []
    for turn in turns:
        if turn["content"] or not turn.get("tool_calls"):
            lines.append(("result" if turn["role"] == "tool" else "reply", str(turn["content"])))
        for call in (each["function"] for each in turn.get("tool_calls", ())):
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            lines.append(("call", f"{call['name']} {arguments}"))
    return lines


@dataclass(frozen=True)
class Problem:
    """A question and, where there is one, its right answer."""

    id: Id
    question: str
    gold: str | None
    solution: str | None = None
    context: tuple[Message, ...] = ()
    """The turns before the question, such as a system prompt."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row as the file had it, for reward functions and the audit's groups."""

    @property
    def prompt(self) -> list[Message]:
        return [*map(unmarked, self.turns)]

    @property
    def turns(self) -> list[Message]:
        """The prompt with its loss marks, to train a reply after."""
        return [*self.context, {"role": "user", "content": self.question}]

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that its row offers."""
        return _tools_among(self.columns)


@dataclass(frozen=True)
class Steps(Problem):
    """A problem with the steps that solve it, in its task's notation."""

    steps: str = ""


@dataclass(frozen=True)
class Response:
    """One sampled answer. Responses that share an `id` are samples of one problem."""

    id: Id
    question: str
    gold: str | None
    response: str
    reasoning: str | None = None
    tokens: int | None = None
    truncated: bool | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    confidence: float | None = None
    """From 0 to 1. If it is given, none is looked for in the text."""
    context: tuple[Message, ...] = ()
    """The turns before the question, such as a system prompt."""
    turns: tuple[Message, ...] = ()
    """Of an episode with tools: all that followed the question, up to the response itself."""
    fault: str | None = None
    """What ended the episode that is not the model's doing. It leaves the response unscored."""

    @classmethod
    def to(cls, problem: Problem, response: str, **more: Any) -> "Response":
        asked = (problem.id, problem.question, problem.gold)
        context = tuple(map(unmarked, problem.context))
        return cls(*asked, response, columns=problem.columns, context=context, **more)

    @property
    def prompt(self) -> list[Message]:
        return [*self.context, {"role": "user", "content": self.question}]


@dataclass(frozen=True)
class Conversation:
    """Turns that end with the assistant's, and the right answer to the last question if known."""

    id: Id
    messages: tuple[Message, ...]
    gold: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that its row offers."""
        return _tools_among(self.columns)

    def last_question(self) -> Problem:
        """A last reply that still calls a tool is no solution."""
        *context, question = up_to_question(self.messages)
        solution = None if CALLS in self.messages[-1] else self.messages[-1]["content"]
        return Problem(
            self.id, question["content"], self.gold, solution, tuple(context), self.columns
        )


@dataclass(frozen=True)
class Choices:
    """A multiple-choice question. `gold` is the right choice's index."""

    id: Id
    question: str
    choices: tuple[str, ...]
    gold: int
    knowledge: tuple[str, ...] = ()
    passage: str = ""
    """What the question is about, where that is given apart."""
    merged: int = 0
    """How many choices were left out as copies of an earlier one."""
    columns: Mapping[str, Any] = field(default_factory=dict)

    def last_question(self) -> Problem:
        text = listing(self.question, self.choices, self.passage)
        return Problem(self.id, text, ascii_uppercase[self.gold], columns=self.columns)


def listing(question: str, choices: Sequence[str], passage: str = "") -> str:
    lines = (f"({letter}) {text}" for letter, text in zip(ascii_uppercase, choices, strict=False))
    return "\n".join(filter(None, [passage, question, *lines]))


@dataclass(frozen=True)
class Answer:
    text: str
    rank: int
    """0 is best, and ties are allowed."""
    feedback: str = ""
    """What someone wrote about it."""
    sources: str = ""
    """What its writer had read, where that differs between the answers."""


@dataclass(frozen=True)
class Preference:
    id: Id
    prompt: tuple[Message, ...]
    answers: tuple[Answer, ...]
    gold: str | None = None
    reference: str | None = None
    """A model answer that is not among the ranked ones."""
    task: str | None = None
    """The kind of request, if the layout tells."""
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pairs(self) -> list[tuple[Answer, Answer]]:
        """Each answer with each worse one."""
        return [(a, b) for a in self.answers for b in self.answers if a.rank < b.rank]

    def last_question(self) -> Problem:
        *context, last = self.prompt
        return Problem(
            self.id, last["content"], self.gold, self.reference, tuple(context), self.columns
        )


def questions_of(records: Sequence[Any]) -> list[Problem]:
    return [each if isinstance(each, Problem) else each.last_question() for each in records]
