"""A generator that is prompted and not trained: few-shot, self-consistency or ReAct."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from refine_core.data.records import Message, Steps
from refine_core.generation.generator import Completion, Generator, Sampling
from refine_core.methods.refiner.prompts import Request, assistant, user
from refine_core.methods.refiner.rounds import Try
from refine_core.methods.refiner.settings import Frozen
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.telemetry import meter

_SEARCHED_PROBLEMS = 50
_MOST_LINES = 40
_PLAIN = "If there is feedback on a previous answer, mend that answer. Reply with the answer alone."
_REACT = (
    "If there is feedback on a previous answer, mend that answer. Reply with a line `Thought: ...` "
    "and then one more: `Run: ANSWER` to see what it gives, or `Finish: ANSWER` to hand it in."
)
_LABEL = re.compile(r"\A(?:(?:previous )?answer|steps|program):\s*", re.IGNORECASE)
_ACT = re.compile(r"\b(run|finish):(.*?)(?:\n\s*(?:observation|thought):|\Z)", re.I | re.DOTALL)


class Demonstration(NamedTuple):
    question: str
    previous: str
    feedback: str
    steps: str


def demonstrations(
    verifier: Verifier, problems: Sequence[Steps], solved: int, seed: int
) -> list[Demonstration]:
    """One repair for each kind of mistake, and then `solved` first tries."""
    rng = random.Random(seed)
    order = rng.sample(problems, min(len(problems), solved + _SEARCHED_PROBLEMS))
    repairs: dict[str, Demonstration] = {}
    for problem in order[solved:] or order:
        for text in verifier.variants(problem, problem.steps, rng):
            said = verifier.oracle(problem, text)
            if said.mistakes and (kind := said.mistakes[0].kind) not in repairs:
                repairs[kind] = Demonstration(problem.question, text, said.text, problem.steps)
                break
    first = (Demonstration(problem.question, "", "", problem.steps) for problem in order[:solved])
    return [*repairs.values(), *first]


def steps_in(verifier: Verifier, question: str, reply: str) -> str:
    """The longest run of lines that parses, and of those the last. Else the reply as it is."""
    lines = [line for line in re.sub(r"```\w*|`", "", reply).splitlines() if line.strip()]
    lines = lines[-_MOST_LINES:]
    for size in range(len(lines), 0, -1):
        for start in range(len(lines) - size, -1, -1):
            part = _LABEL.sub("", "\n".join(lines[start : start + size]).strip())
            if verifier.written(question, part):
                return part
    return reply.strip()


class Prompted:
    def __init__(
        self,
        model: Generator,
        verifier: Verifier,
        how: Frozen,
        shown: Sequence[Demonstration],
        sampling: Sampling,
    ) -> None:
        self._model, self._verifier, self._how, self._shown = model, verifier, how, shown
        self._sampling = replace(sampling, thinking=False)

    def write(self, requests: Sequence[Request]) -> list[Try]:
        if self._how.strategy == "react":
            return self._react(requests)
        count, sampling = 1, self._sampling
        if self._how.strategy == "self_consistency":
            count, sampling = (
                self._how.samples,
                replace(sampling, temperature=self._how.temperature),
            )
        replies = self._ask([self._prompt(r) for r in requests for _ in range(count)], sampling)
        return [
            self._elected(request.question, replies[i * count : (i + 1) * count])
            for i, request in enumerate(requests)
        ]

    def _elected(self, question: str, replies: Sequence[Completion]) -> Try:
        """The first try that has the most frequent answer. One without an answer has no vote."""
        tries = [Try(steps_in(self._verifier, question, r.text), r.truncated) for r in replies]
        answers = [self._verifier.answer(question, each.text) for each in tries]
        votes = Counter(answer for answer in answers if answer is not None).most_common(1)
        return tries[answers.index(votes[0][0]) if votes else 0]

    def _react(self, requests: Sequence[Request]) -> list[Try]:
        """Its tool is the task's `execute`. Without a `Finish`, what it ran last counts."""
        talks, tries = dict(enumerate(map(self._prompt, requests))), dict[int, Try]()
        for _ in range(self._how.react_steps):
            replies = self._ask([*talks.values()], self._sampling) if talks else []
            for place, reply in zip([*talks], replies, strict=True):
                question, act = requests[place].question, _ACT.search(reply.text)
                steps = steps_in(self._verifier, question, act[2] if act else reply.text)
                if place not in tries or self._verifier.written(question, steps):
                    tries[place] = Try(steps, reply.truncated)
                if act and act[1].lower() == "run":
                    said = reply.text[: act.end(2)]
                    talks[place] = [*talks[place], assistant(said), self._observed(question, steps)]
                else:
                    del talks[place]
        return [tries[place] for place in range(len(requests))]

    def _observed(self, question: str, steps: str) -> Message:
        return user(f"Observation: {self._verifier.answer(question, steps) or 'It gives nothing.'}")

    def _prompt(self, request: Request) -> list[Message]:
        turns: list[Message] = []
        is_react = self._how.strategy == "react"
        for question, previous, feedback, steps in self._shown:
            turns.append(self._asked(Request(question, previous, feedback)))
            if is_react:
                turns += [
                    assistant(f"Thought: I will see what this gives.\nRun: {steps}"),
                    self._observed(question, steps),
                ]
            turns.append(assistant(f"Thought: That fits.\nFinish: {steps}" if is_react else steps))
        first, *rest = [*turns, self._asked(request)]
        task = f"{self._verifier.instruction} {_REACT if is_react else _PLAIN}"
        return [user(f"{task}\n\n{first['content']}"), *rest]

    def _asked(self, request: Request) -> Message:
        repair = f"\nPrevious answer: {request.previous}\nFeedback: {request.feedback}"
        shown = self._verifier.show(request.question)
        return user(f"Problem: {shown}{repair if request.feedback else ''}")

    def _ask(self, prompts: Sequence[list[Message]], sampling: Sampling) -> list[Completion]:
        with meter.phase("sample"):
            return self._model.generate(prompts, sampling, "replies of the generator")
