"""The critic's examples: golds, rule-made variants, and tries of the generator and a teacher."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from refine_core.context import Context, Summary
from refine_core.data.records import Message, Steps
from refine_core.errors import InputError
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.frozen import Demonstration, demonstrations, steps_in
from refine_core.methods.refiner.models import Models
from refine_core.methods.refiner.prompts import Request, assistant, user
from refine_core.methods.refiner.settings import CriticData, RefinerJob
from refine_core.methods.refiner.tasks.feedback import NO_HINT
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.stages.sampling import open_teacher
from refine_core.storage.files import read_jsonl, write_jsonl

logger = logging.getLogger(__name__)

STAGE, _EXAMPLES, _DEMONSTRATIONS = "critic_data", "examples.jsonl", "demonstrations.jsonl"
_MOST_PASSING = 2 / 3
_SPOIL = (
    "You write flawed solutions for training a checker. Change the right solution as little as you "
    "can, so that the checker's remark becomes true. Reply with the flawed solution alone."
)
Made = Iterator[tuple[Steps, str]]


class Example(NamedTuple):
    question: str
    steps: str
    feedback: str
    origin: str
    held_out: bool


T = TypeVar("T", Example, Demonstration)


def make_examples(
    context: Context[RefinerJob], verifier: Verifier, train: Sequence[Steps], held: Sequence[Steps]
) -> Summary:
    """The oracle labels them all, whatever mistake was meant."""
    job, problems = context.job, [*train, *held]
    shown: list[Demonstration] = []
    if job.generator or job.teacher:
        solved = job.generator.demonstrations if job.generator else 0
        shown = demonstrations(verifier, train, solved, job.seed)
    origins: dict[str, Made] = {
        "gold": ((problem, problem.steps) for problem in problems),
        "generator": _tried(context, verifier, problems, shown),
        "teacher": _written(context, verifier, problems, shown),
        "rules": _perturbed(verifier, problems, job.critic_data, job.seed),
    }
    aside, dropped = {problem.question for problem in held}, Counter[str]()
    examples: dict[tuple[str, str], Example] = {}
    for origin, made in origins.items():
        for problem, text in made:
            question, steps = problem.question, verifier.tidy(problem.question, text)
            if origin == "teacher" and verifier.written(question, text) is None:
                dropped["unreadable replies of the teacher"] += 1
            elif (key := (verifier.show(question), steps)) in examples:
                dropped["repeats"] += 1
            elif verifier.is_other_way(problem, text):
                dropped["right by other steps"] += 1
            else:
                said = verifier.oracle(problem, text).text
                examples[key] = Example(question, steps, said, origin, question in aside)
    counts = Counter(example.origin for example in examples.values())
    logger.info(f"{STAGE}: {_listed(counts)}; left out: {_listed(dropped) or 'none'}")
    if len(counts) == 1:
        raise InputError(
            "The critic's data has only golds. Raise critic_data.perturbed, or use another teacher."
        )
    passing = sum(example.feedback == NO_HINT for example in examples.values())
    if passing > _MOST_PASSING * len(examples):
        logger.warning(
            f"{STAGE}: {passing} of {len(examples)} examples have no mistake, so the critic may "
            "learn to pass everything. Raise critic_data.perturbed."
        )
    if job.teacher and not counts["teacher"]:
        logger.warning(f"{STAGE}: no reply of the teacher could be used.")
    if context.ranks.leads:
        write_jsonl(context.folder / _EXAMPLES, (each._asdict() for each in examples.values()))
        if job.generator:
            write_jsonl(context.folder / _DEMONSTRATIONS, (each._asdict() for each in shown))
    return {"problems": len(problems), "examples": dict(counts), "left_out": dict(dropped)}


def read_examples(context: Context[Any]) -> list[Example]:
    return _read(context, _EXAMPLES, Example)


def read_demonstrations(context: Context[Any]) -> list[Demonstration]:
    return _read(context, _DEMONSTRATIONS, Demonstration)


def _perturbed(verifier: Verifier, problems: Sequence[Steps], how: CriticData, seed: int) -> Made:
    for problem in problems if how.perturbed else ():
        rng = random.Random(f"{seed}/{problem.id}")
        variants = verifier.variants(problem, problem.steps, rng)
        for _, text in zip(range(how.perturbed), variants, strict=False):
            is_twice = rng.random() < how.second_edit
            yield problem, next(verifier.variants(problem, text, rng), text) if is_twice else text


def _tried(
    context: Context[RefinerJob],
    verifier: Verifier,
    problems: Sequence[Steps],
    shown: Sequence[Demonstration],
) -> Made:
    job, how, models = context.job, context.job.critic_data, Models(context, verifier)
    if repeated := [problem for problem in problems for _ in range(how.tries)]:
        sampling = Sampling(how.max_tokens, how.temperature, seed=job.seed)
        opened = (
            models.frozen(shown, sampling) if job.generator else models.trained("warmup", sampling)
        )
        with opened as write:
            tries = write([Request(problem.question) for problem in repeated])
        yield from ((p, each.text) for p, each in zip(repeated, tries, strict=True))


def _written(
    context: Context[RefinerJob],
    verifier: Verifier,
    problems: Sequence[Steps],
    shown: Sequence[Demonstration],
) -> Made:
    """The teacher is given the gold, and the feedback that a rule-made mistake would get."""
    job, how, rng = context.job, context.job.critic_data, random.Random(context.job.seed)
    if not job.teacher:
        return

    def asked(question: str, steps: str, remark: str) -> Message:
        right = verifier.tidy(question, steps)
        return user(
            f"{_SPOIL}\nProblem: {verifier.show(question)}\nRight: {right}\nRemark: {remark}"
        )

    def remark(problem: Steps) -> str:
        return verifier.oracle(problem, verifier.flawed(problem, rng) or "").text

    turns = [
        turn
        for question, flawed, feedback, steps in shown
        if feedback
        for turn in (asked(question, steps, feedback), assistant(flawed))
    ]
    repeated = [problem for problem in problems for _ in range(how.written)]
    prompts = [[*turns, asked(p.question, p.steps, remark(p))] for p in repeated]
    sampling = Sampling(how.max_tokens, how.temperature, seed=job.seed, thinking=False)
    with open_teacher(context, job.teacher) as teacher:
        replies = teacher.generate(prompts, sampling, "mistakes of the teacher")
    for problem, reply in zip(repeated, replies, strict=True):
        yield problem, steps_in(verifier, problem.question, reply.text)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def _read(context: Context[Any], name: str, kind: type[T]) -> list[T]:
    try:
        if rows := [kind(**row) for row in read_jsonl(context.result_of(STAGE, name))]:
            return rows
    except (OSError, ValueError, TypeError):
        pass
    stored = context.workspace.store.uri(f"{context.folder_of(STAGE)}/{name}")
    raise InputError(f"{stored} is missing or damaged. Use --redo {STAGE}.")
