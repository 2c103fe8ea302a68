"""OpenAI's chat API: what a request may hold, and the shapes of a reply."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from refine_core.audit.abstaining.certificate import Decision
from refine_core.data.records import Message
from refine_core.errors import RefineError, excerpt
from refine_core.generation.generator import Completion

Json = dict[str, Any]

MOST_CHOICES = 8

_IGNORED = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_tokens", "max_completion_tokens", "min_tokens"),
    *("reasoning_effort", "verbosity", "chat_template_kwargs", "parallel_tool_calls", "prediction"),
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
}
_IGNORED_IN_TURN = {"name", "reasoning", "reasoning_content", "refusal", "annotations"}
_NEUTRAL: dict[str, list[Any]] = {
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "modalities": [["text"]],
}
"""Values that ask for nothing, as an empty one of any field does."""


class RequestError(RefineError):
    """A request gets no reply but this. `param` is the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError('The model reads only parts like {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


class _Fields(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)


class _Turn(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]


class _StreamOptions(_Fields):
    include_usage: bool | None = None


class _Body(_Fields):
    messages: list[_Turn] = Field(min_length=1)
    model: str | None = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    choices: int
    stream: bool
    include_usage: bool
    ignored: list[str]
    """The fields that were sent, and change nothing."""


def parse(content: bytes, name: str) -> ChatRequest:
    """`name` is the model that this server has."""
    body = _validated(content)
    if body.model not in (None, name):
        cause = f"This server has the model {name!r}, not {excerpt(body.model)}."
        raise RequestError(404, cause, "model", "model_not_found")
    ignored = _ignored(body, _IGNORED, "")
    for turn in body.messages:
        ignored |= _ignored(turn, _IGNORED_IN_TURN, "messages.")
    if (last := body.messages[-1]).role != "user" or not last.content.strip():
        raise RequestError(400, "The last message must be the user's question.", "messages")
    messages = [
        {"role": "system" if turn.role == "developer" else turn.role, "content": turn.content}
        for turn in body.messages
    ]
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return ChatRequest(messages, body.n or 1, bool(body.stream), include_usage, sorted(ignored))


def _validated(content: bytes) -> _Body:
    try:
        values = from_json(content)
    except ValueError as error:
        raise RequestError(400, f"The request is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise RequestError(400, "The request must be a JSON object.")
    try:
        return _Body.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        param, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise RequestError(400, f"{param}: {cause}.", param) from None


def _ignored(fields: _Fields, harmless: set[str], prefix: str) -> set[str]:
    """Any other field would promise a client something that the reply does not keep."""
    given = {name: value for name, value in (fields.model_extra or {}).items() if value is not None}
    for name, value in given.items():
        if name not in harmless and value and value not in _NEUTRAL.get(name, ()):
            raise RequestError(
                400,
                f"{excerpt(prefix + name)} is not supported: this server answers only as its "
                "model was audited. Leave it out, or serve the model without --abstain.",
                prefix + name,
                "unsupported_parameter",
            )
    return {prefix + name for name in given}


@dataclass(frozen=True)
class Choice:
    """All that a client may see of one sample. A withheld answer is no part of it."""

    message: Json
    finish_reason: str
    refine: Json
    tokens: int

    @classmethod
    def of(cls, decision: Decision, completion: Completion | None = None) -> "Choice":
        refine = {name: getattr(decision, name) for name in ("confidence", "abstained", "reason")}
        tokens = (completion and completion.tokens) or 0
        if decision.abstained or completion is None:
            return cls({"content": decision.message}, "stop", refine, tokens)
        reasoning = {"reasoning": completion.reasoning} if completion.reasoning else {}
        ending = "length" if completion.truncated else "stop"
        return cls({"content": completion.text, **reasoning}, ending, refine, tokens)


@dataclass(frozen=True)
class Reply:
    """The reply to one request, whole or in chunks."""

    request: ChatRequest
    model: str
    prompt_tokens: int
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, choices: Sequence[Choice]) -> Json:
        listed = [
            {"index": index, "message": {"role": "assistant", **choice.message}} | _ending(choice)
            for index, choice in enumerate(choices)
        ]
        return self._object("chat.completion", listed) | self._usage(choices) | self._notes()

    def first_chunks(self) -> Iterator[Json]:
        for index in range(self.request.choices):
            yield self._chunk(index, {"role": "assistant", "content": ""}) | self._notes()

    def last_chunks(self, choices: Sequence[Choice]) -> Iterator[Json]:
        for index, choice in enumerate(choices):
            yield self._chunk(index, choice.message)
            yield self._chunk(index, {}, **_ending(choice))
        if self.request.include_usage:
            yield self._object("chat.completion.chunk", []) | self._usage(choices)

    def _chunk(self, index: int, delta: Json, **more: Any) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": None} | more
        return self._object("chat.completion.chunk", [choice])

    def _object(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        read, written = self.prompt_tokens, sum(choice.tokens for choice in choices)
        usage = {"prompt_tokens": read, "completion_tokens": written}
        return {"usage": usage | {"total_tokens": read + written}}

    def _notes(self) -> Json:
        return {"refine": {"ignored": self.request.ignored}}


def _ending(choice: Choice) -> Json:
    return {"finish_reason": choice.finish_reason, "refine": choice.refine}
