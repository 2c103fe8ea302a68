"""The first try, and what the learned critic, the oracle and the control each make of it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import Findings, Scored
from refine_core.data.records import Response, Steps
from refine_core.grading.grader import Grade
from refine_core.methods.refiner.prompts import Request
from refine_core.methods.refiner.rounds import (
    Attempt,
    Critic,
    Repair,
    Try,
    Writer,
    repair,
    transcript,
)
from refine_core.methods.refiner.settings import RepairAudit
from refine_core.methods.refiner.tasks.feedback import Feedback
from refine_core.methods.refiner.tasks.verifier import Verifier

_UNCHECKED = "the task cannot check these answers"
_ACCURACIES = ("accuracy_critic", "accuracy_oracle", "accuracy_control")


@dataclass(frozen=True)
class RoundsAuditor:
    verifier: Verifier
    problems: Sequence[Steps]
    how: RepairAudit
    seed: int

    def audit_model(self, write: Writer, learned: Critic) -> ModelAudit:
        """The learned critic's rounds come first, and get only the questions."""
        verifier, how, questions = self.verifier, self.how, [p.question for p in self.problems]
        first = write([*map(Request, questions)])
        texts = [each.text for each in first]
        by_critic = {"critic": repair(verifier, questions, texts, write, learned, how.rounds)}
        for name, critic in self._oracles().items():
            # Random feedback may differ the next time, so a repeat does not cost it its rounds.
            given = (write, critic, how.oracle_rounds, name == "oracle")
            by_critic[name] = repair(verifier, questions, texts, *given)
        rows, found = [*map(self._scored, self.problems, first)], Findings()
        for place, (problem, row) in enumerate(zip(self.problems, rows, strict=True)):
            own = {name: repairs[place] for name, repairs in by_critic.items()}
            self._note_repairs(row, problem, own)
            self._note_critic(row, problem, own["critic"])
            row.sequel.extend(transcript(verifier, problem.question, own["critic"])[2:])
            for name, each in own.items():
                said = [feedback.text for feedback in each.feedback]
                found.keep(row, name, tries=each.tries, feedback=said, stop=each.stop)
        self._check_critic(rows, learned)
        found.explain(["critic_false_alarm_rate"], "no first try is right")
        found.explain(["critic_miss_rate"], "no first try is wrong")
        if all(row.correct is None for row in rows):
            found.explain(["accuracy", *_ACCURACIES], _UNCHECKED)
        found.notes.append("The oracle reads the gold, so its figures are upper bounds.")
        sampling = how.model_dump(include={"max_tokens", "rounds", "oracle_rounds"})
        return ModelAudit(rows, how, self.seed, found, sampling=sampling)

    def _oracles(self) -> dict[str, Critic]:
        verifier = self.verifier

        def control(problem: Steps, steps: str, rng: random.Random) -> Feedback:
            if not (true := verifier.oracle(problem, steps)).mistakes:
                return true
            return verifier.random_feedback(problem.question, steps, rng, may_pass=False)

        def noisy(percent: int) -> Critic:
            return self._critic(lambda p, steps, rng: verifier.noisy(p, steps, percent / 100, rng))

        noises = {f"noise@{percent}": noisy(percent) for percent in self.how.noise_percent}
        return {"oracle": noisy(0), "control": self._critic(control), **noises}

    def _critic(self, judge: Callable[[Steps, str, random.Random], Feedback]) -> Critic:
        rngs = [self._rng(problem) for problem in self.problems]
        return lambda asked: [judge(self.problems[i], steps, rngs[i]) for i, _, steps in asked]

    def _rng(self, problem: Steps) -> random.Random:
        return random.Random(f"{self.seed}/{problem.id}")

    def _scored(self, problem: Steps, first: Try) -> Scored:
        answer = self.verifier.answer(problem.question, first.text)
        right = self.verifier.is_right(problem, first.text)
        grade = Grade(
            answer,
            "unscored" if right is None else "correct" if right else "wrong",
            None,
            well_formed=False,
            citations=frozenset(),
            attempted=False,
            reason=_UNCHECKED if right is None else None,
        )
        asked = (problem.id, problem.question, problem.gold, first.text)
        return Scored(Response(*asked, truncated=first.truncated, columns=problem.columns), grade)

    def _note_repairs(self, row: Scored, problem: Steps, own: dict[str, Repair]) -> None:
        verifier, first = self.verifier, self.verifier.is_exact(problem, row.response.response)
        exact = {name: verifier.is_exact(problem, each.tries[-1]) for name, each in own.items()}
        row.note(exact_match=first, **{f"exact_match_{name}": x for name, x in exact.items()})
        for metric in _ACCURACIES:
            last = own[metric.removeprefix("accuracy_")].tries[-1]
            row.note(**{metric: verifier.is_right(problem, last)})
        row.note(critic_gain=exact["critic"] - first, oracle_gain=exact["oracle"] - first)
        row.note(oracle_over_control=exact["oracle"] - exact["control"])

        def is_good(text: str) -> bool:
            right = verifier.is_right(problem, text)
            return verifier.is_exact(problem, text) if right is None else right

        for name, rounds in (("critic", self.how.rounds), ("oracle", self.how.oracle_rounds)):
            good = [is_good(own[name].after(number)) for number in range(rounds + 1)]
            for number in range(1, rounds + 1):
                row.note(**{f"{name}_fixed_rate@{number}": good[number] > good[number - 1]})
                row.note(**{f"{name}_broken_rate@{number}": good[number] < good[number - 1]})

    def _note_critic(self, row: Scored, problem: Steps, own: Repair) -> None:
        said, true = own.feedback[0], self.verifier.oracle(problem, own.tries[0])
        row.note(critic_exact_match=said.agrees_with(true))
        row.note(critic_unparsed_rate=said.mistakes is None)
        if not true.mistakes:
            row.note(critic_false_alarm_rate=bool(said.mistakes))
        elif not self.verifier.is_other_way(problem, own.tries[0]):
            row.note(critic_miss_rate=not said.mistakes)

    def _check_critic(self, rows: Sequence[Scored], learned: Critic) -> None:
        """As in the paper: on golds and rule-made variants, in the ratio 1 to 3."""
        verifier, attempts = self.verifier, []
        for place, problem in enumerate(self.problems):
            rng = self._rng(problem)
            variant = rng.randrange(4) and next(
                verifier.variants(problem, problem.steps, rng), None
            )
            steps = verifier.tidy(problem.question, variant or problem.steps)
            attempts.append(Attempt(place, problem.question, steps))
        for (place, _, steps), said in zip(attempts, learned(attempts), strict=True):
            true = verifier.oracle(self.problems[place], steps)
            rows[place].note(critic_exact_match_perturbed=said.agrees_with(true))
