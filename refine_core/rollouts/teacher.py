"""A teacher that reads a student's very tokens: on this machine, or on vLLM's server.

It reads each prompt in its own chat template, and then the student's completion.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from refine_core.config.job import Endpoint, Job
from refine_core.errors import InputError, excerpt
from refine_core.generation.api_keys import KeyRefusedError
from refine_core.generation.chat import Chat
from refine_core.generation.generator import Prompt
from refine_core.generation.loading import load_chat
from refine_core.generation.reply_format import ANSWER, QUESTION, THINK_PREFILL
from refine_core.models.labels import Labelled, continued, label_count
from refine_core.models.loading import ModelSpec, context_length, load_model
from refine_core.telemetry import meter

_DECODED_AT_ONCE = 4096


class UnfitTeacherError(InputError):
    """The teacher cannot tell how likely the student's tokens are."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(
            f"teacher: {cause}. {fix}, or set `mode: answers`, which works with any teacher."
        )
        self.cause = cause


@dataclass(frozen=True)
class Completed:
    """A prompt with a completion, in the student's tokens."""

    messages: Prompt
    prompt: list[int]
    completion: list[int]
    sampled: Sequence[float] = ()
    """The sampler's log-probabilities, if the student wrote it."""


@dataclass(frozen=True)
class Paired:
    """One completion as each model reads it. Both have as many labels, which may be none."""

    student: Labelled
    teacher: Labelled
    sampled: Sequence[float] = ()
    is_cut: bool = False
    """Whether it ends early, at the teacher's context or at a token that the teacher lacks."""
    logprobs: Sequence[float] = ()
    """A served teacher's, of its labels."""

    @property
    def tokens(self) -> int:
        return len(self.student[0])

    @property
    def labels(self) -> int:
        return label_count(self.student)


class Teacher(ABC):
    """Making one raises `UnfitTeacherError`, unless it has the student's vocabulary."""

    vocabulary: int
    """How many tokens both models have."""
    context: int
    end_of_turn: int

    def __init__(self, student: Chat) -> None:
        self.student = student

    @abstractmethod
    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]: ...

    @cached_property
    def swapped(self) -> dict[int, int]:
        """If the two end a turn with different tokens, each one's stands for the other's."""
        own, other = self.end_of_turn, self.student.end_of_turn
        return {} if own == other else {own: other, other: own}

    def pair(self, rows: Sequence[Completed]) -> list[Paired]:
        pairs = []
        for row, own in zip(rows, self._encode([row.messages for row in rows]), strict=True):
            own = self._opened_like(row.prompt, own)
            unknown = (i for i, token in enumerate(row.completion) if token >= self.vocabulary)
            read = row.completion[: max(0, min(self.context - len(own), next(unknown, 2**31)))]
            sides = (
                continued(row.prompt, read),
                continued(own, [self.swapped.get(token, token) for token in read]),
            )
            pairs.append(Paired(*sides, row.sampled[: len(read)], len(read) < len(row.completion)))
        return pairs

    def _opened_like(self, students: list[int], own: list[int]) -> list[int]:
        """A template may begin the reply with `<think>`. The teacher must see the student's."""
        text, other = map(self.student.decode, (own, students))
        mine, wanted = (
            found[0] if (found := THINK_PREFILL.search(x)) else "" for x in (text, other)
        )
        return own if mine == wanted else self.student.encode(text.removesuffix(mine) + wanted)

    @staticmethod
    def _other_vocabulary(name: str, example: str) -> UnfitTeacherError:
        cause = f"{name} has another vocabulary than the student ({example})"
        return UnfitTeacherError(cause, "Use a teacher with the student's tokenizer")


class LocalTeacher(Teacher):
    """It holds no weights."""

    def __init__(self, student: Chat, spec: ModelSpec) -> None:
        super().__init__(student)
        if spec.is_seq2seq:
            raise UnfitTeacherError(f"{spec.name} is an encoder-decoder model", "Use a causal one")
        self.spec, self._chat = spec, load_chat(spec)
        own, other = (set(x.tokenizer.get_vocab().items()) for x in (self._chat, student))
        if differing := own ^ other:
            text, token = min(differing, key=lambda item: item[::-1])
            whose = "teacher" if (text, token) in own else "student"
            example = f"only the {whose} has {excerpt(text)} as token {token}"
            raise self._other_vocabulary(spec.name, example)
        self.vocabulary = min(self._chat.embeddings, student.embeddings)
        self.context, self.end_of_turn = context_length(spec.config), self._chat.end_of_turn

    def load(self, to_device: bool = True) -> Any:
        return load_model(self.spec, self._chat, None, to_device)

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self._chat.encode(self._chat.render(prompt)) for prompt in prompts]


class ServedTeacher(Teacher):
    def __init__(self, student: Chat, endpoint: Endpoint) -> None:
        from refine_core.generation.endpoint import EndpointGenerator

        super().__init__(student)
        self._server = EndpointGenerator(endpoint)
        self.vocabulary = min(len(student.tokenizer), student.embeddings)
        try:
            [(whole, context)] = self._server.tokenize([[QUESTION, ANSWER]])
            self._require_vocabulary(endpoint.model)
            self._server.prompt_logprobs([whole])
        except (KeyRefusedError, UnfitTeacherError):
            raise
        except InputError as error:
            cause = f"the server gives no log-probabilities of given tokens ({error})"
            raise UnfitTeacherError(cause, "Serve it with vLLM, or leave out its url") from None
        self.context = context - 1  # A request must leave room for one new token.
        self.end_of_turn = self._find_end_of_turn(whole)

    def pair(self, rows: Sequence[Completed]) -> list[Paired]:
        with meter.phase("teacher"):
            pairs = super().pair(rows)
            found = iter(self._server.prompt_logprobs([x.teacher[0] for x in pairs if x.labels]))
        return [replace(x, logprobs=next(found)[-x.labels :]) if x.labels else x for x in pairs]

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [ids for ids, _ in self._server.tokenize(prompts)]

    def _require_vocabulary(self, name: str) -> None:
        """The server spells out every token, and the one after the student's last."""
        student, count = self.student, len(self.student.tokenizer)
        starts = range(0, self.vocabulary, _DECODED_AT_ONCE)
        for part in ([*range(i, min(i + _DECODED_AT_ONCE, self.vocabulary))] for i in starts):
            if self._server.detokenize(part) not in (
                student.decode(part),
                student.tokenizer.decode(part),
            ):
                raise self._other_vocabulary(name, f"its tokens {part[0]} to {part[-1]} differ")
        try:
            extra = self._server.detokenize([count])
        except InputError:
            return
        if extra:
            example = f"only the teacher has {excerpt(extra)} as token {count}"
            raise self._other_vocabulary(name, example)

    def _find_end_of_turn(self, whole: list[int]) -> int:
        """The first special token after a reply, unless the student's own is there."""
        ending = self.student.decode(whole).partition(ANSWER["content"])[2]
        after, added = self.student.encode(ending), self.student.tokenizer.added_tokens_decoder
        special = [token for token in after if token in added and added[token].content.strip()]
        own = self.student.end_of_turn
        return special[0] if special and own not in special else own


def teacher_of(job: Job, endpoint: Endpoint, student: Chat) -> Teacher:
    if endpoint.url:
        return ServedTeacher(student, endpoint)
    return LocalTeacher(
        student, ModelSpec(endpoint.model, None, job.precision, job.trust_remote_code)
    )
