"""The feedback loop: the generator learns the gold, first alone and then after its own tries."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from refine_core.context import Summary
from refine_core.data.records import Steps
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.prompts import Request, generator_input
from refine_core.methods.refiner.settings import Loop
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.methods.refiner.training.supervised import Encoder, Pair
from refine_core.stages.supervised import train_supervised
from refine_core.training.algorithms.supervised import Row
from refine_core.training.setup import Setup
from refine_core.training.sources.base import like_batches


class Turns(NamedTuple):
    inputs: list[list[str]]
    """For each turn, each problem's."""
    exact: list[float]
    """For each turn but the last, the share of its tries that match the gold."""


def explore(
    verifier: Verifier,
    problems: Sequence[Steps],
    how: Loop,
    sample: Callable[[int, list[str]], list[str]],
    rng: random.Random,
) -> Turns:
    """Picking one of k samples at random is drawing one. Nothing is drawn after the last turn."""
    turns = Turns([[generator_input(verifier, Request(p.question)) for p in problems]], [])
    for turn in range(how.turns - 1):
        tries = sample(turn, turns.inputs[-1])
        exact = [*map(verifier.is_exact, problems, tries)]
        turns.exact.append(fmean(exact))
        turns.inputs.append([])
        for problem, text, is_exact in zip(problems, tries, exact, strict=True):
            is_spoilt = is_exact and rng.random() < how.perturb_right_tries
            shown = (is_spoilt and verifier.flawed(problem, rng)) or text
            turns.inputs[-1].append(_after(verifier, problem, shown, how.noise, rng))
    return turns


def rows_of(
    encoder: Encoder, problems: Sequence[Steps], inputs: Sequence[Sequence[str]]
) -> list[Row]:
    """Each term is a row of its own, so a short first try is not padded to a repair's length."""
    return [
        Row({_name(turn): encoder.labelled((text, problem.steps))})
        for turn, texts in enumerate(inputs)
        for problem, text in zip(problems, texts, strict=True)
    ]


def weights_of(how: Loop) -> dict[str, float]:
    return dict.fromkeys(map(_name, range(how.turns)), 1.0)


def train_loop(
    setup: Setup, verifier: Verifier, how: Loop, problems: Sequence[Steps], held: Sequence[Steps]
) -> Summary:
    encoder, seed, size = Encoder(setup), setup.context.job.seed, how.batch_size
    encoder.warn_of_unwritable([("", problem.steps) for problem in problems])
    steps = how.steps_for(len(problems), size)
    batches = like_batches(problems, steps, size, seed, lambda p: len(p.question) + len(p.steps))
    sampling = Sampling(how.max_completion_length, how.temperature, how.top_p, seed)

    def prepare(step: int) -> tuple[list[Row], dict[str, float]]:
        def sample(turn: int, texts: list[str]) -> list[str]:
            return encoder.sample(texts, sampling, (step * how.turns + turn) * size)

        turns = explore(verifier, batches[step], how, sample, random.Random(f"{seed}/{step}"))
        figures = {f"exact_match/{_name(turn)}": share for turn, share in enumerate(turns.exact)}
        return rows_of(encoder, batches[step], turns.inputs), figures

    # Held-out repairs are of rule-made mistakes, so that all evaluations have the same inputs.
    rng = random.Random(seed)
    inputs = [[generator_input(verifier, Request(problem.question)) for problem in held]]
    if how.turns > 1:
        inputs.append(
            [_after(verifier, p, verifier.flawed(p, rng) or p.steps, 0, rng) for p in held]
        )
    pairs: list[Pair] = [(text, p.steps) for p, text in zip(held, inputs[-1], strict=True)]
    validation = encoder.validation(how, rows_of(encoder, held, inputs), len(problems), pairs)
    done = train_supervised(setup, steps, prepare, weights_of(how), validation, how.dropout)
    return {"problems": len(problems), "held_out": len(held), **done}


def _after(verifier: Verifier, problem: Steps, text: str, noise: float, rng: random.Random) -> str:
    said, question = verifier.noisy(problem, text, noise, rng), problem.question
    return generator_input(verifier, Request(question, verifier.tidy(question, text), said.text))


def _name(turn: int) -> str:
    return f"turn_{turn + 1}"
