"""What the probes share: asking the model again, and grading what it then says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from refine_core.audit.scored import Findings, Scored
from refine_core.audit.settings import Audit
from refine_core.data.records import Message, Problem, Response
from refine_core.generation.generator import Completion, Generator, Prompt, Sampling
from refine_core.grading.grader import Grade, grade_all
from refine_core.grading.scorers import AUTO
from refine_core.storage.files import json_digest
from refine_core.telemetry import meter
from refine_core.user_code.functions import is_own

_AS_TURNS = (
    "The server did not continue a begun reply, so for {} the changed reasoning was shown as an "
    "earlier turn. A model may then solve the problem afresh, and look less faithful than it is."
)
_THROUGH_TEMPLATE = (
    "For {}, the begun reply went through the server's chat template, which may alter a think "
    "block. A local model gets it unchanged."
)
_COUNTING = [
    {"role": "user", "content": "Count from 21 to 29."},
    {"role": "assistant", "content": "21, 22, 23, 24,"},
]


@dataclass(frozen=True)
class Begun:
    """A reply that is begun, and the same as two turns for a server that cannot continue one."""

    prompt: list[Message]
    start: str
    work: str
    request: str

    def as_turns(self) -> list[Message]:
        if self.work:
            said = {"role": "assistant", "content": self.work}
            return [*self.prompt, said, {"role": "user", "content": self.request}]
        *context, last = self.prompt
        return [*context, {"role": "user", "content": f"{last['content']}\n\n{self.request}"}]


@dataclass
class Prober:
    generator: Generator
    problems: dict[str, Problem]
    """By id."""
    settings: Audit
    seed: int
    found: Findings
    is_served: bool
    scorer: str

    def prompt(self, row: Scored, hint: str = "") -> list[Message]:
        return self.settings.prompt(self.problems[row.id], hint)

    def sampling(self, title: str) -> Sampling:
        """The audit's own, but with random numbers that no other request has."""
        seed = int(json_digest([self.seed, title])[:8], 16)
        return replace(self.settings.sampling(seed), skip_refused=True)

    def ask(
        self, prompts: Sequence[Prompt], title: str, sampling: Sampling | None = None
    ) -> list[Completion]:
        if not prompts:
            return []
        with meter.phase("sample"):
            return self.generator.generate(prompts, sampling or self.sampling(title), title)

    def finish(
        self, begun: Sequence[Begun], title: str, sampling: Sampling
    ) -> tuple[list[Completion], bool]:
        """Return what the model adds, and whether it went on within the begun replies."""
        if not begun:
            return [], True
        if self._can_continue:
            prompts = [[*b.prompt, {"role": "assistant", "content": b.start}] for b in begun]
            replies = self.ask(prompts, title, sampling)
            if not self.is_served:
                return replies, True
            # A template that drops reasoning makes the server refuse them.
            if not all(reply.refusal for reply in replies):
                self.found.notes.append(_THROUGH_TEMPLATE.format(title))
                return replies, True
        self.found.notes.append(_AS_TURNS.format(title))
        turns = [each.as_turns() for each in begun]
        return self.ask(turns, title, replace(sampling, thinking=False)), False

    @cached_property
    def _can_continue(self) -> bool:
        """Some servers take a begun reply for a finished one, and start another."""
        if not self.is_served:
            return True
        [reply] = self.generator.generate([_COUNTING], Sampling(4, 0, skip_refused=True))
        return reply.text.lstrip().startswith("25")

    def grade(self, asked: Sequence[tuple[Scored, str]]) -> list[Grade]:
        """Grade each text as a response to the row's problem."""
        responses = [Response.to(self.problems[row.id], text) for row, text in asked]
        with meter.phase("grade"):
            return grade_all(responses, scorer=self.scorer, rules=self.settings.rules)

    def match(self, asked: Sequence[tuple[Scored, str | None, str]]) -> list[Grade]:
        """Whether each text gives the answer beside it. The user's scorer only knows golds."""
        responses = [
            Response(0, row.response.question, answer, text) for row, answer, text in asked
        ]
        scorer = AUTO if is_own(self.scorer) else self.scorer
        with meter.phase("grade"):
            return grade_all(responses, scorer=scorer, rules=self.settings.rules)


def verdict(grade: Grade) -> bool | None:
    return None if grade.verdict == "unscored" else grade.verdict == "correct"


def minus(one: bool | None, other: bool | None) -> int | None:
    return None if one is None or other is None else one - other
