"""`refine ask`: one problem, round by round."""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated

import typer

from refine_core.config.environment import API_KEY
from refine_core.context import Context
from refine_core.errors import InputError
from refine_core.generation.api_keys import KeyRefusedError
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.models import Models
from refine_core.methods.refiner.prompts import Request
from refine_core.methods.refiner.rounds import Attempt, Try, Writer, repair, transcript, try_lines
from refine_core.methods.refiner.settings import RefinerJob
from refine_core.methods.refiner.tasks.base import Mistake
from refine_core.methods.refiner.tasks.feedback import Feedback
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.methods.refiner.training.critic_data import read_demonstrations

logger = logging.getLogger(__name__)


def greedy(job: RefinerJob) -> Sampling:
    return Sampling(job.audit.max_tokens, 0, seed=job.seed)


def open_generator(
    context: Context[RefinerJob], models: Models, stage: str = "loop"
) -> AbstractContextManager[Writer]:
    if context.job.generator:
        return models.frozen(read_demonstrations(context), greedy(context.job))
    return models.trained(stage, greedy(context.job))


def ask(
    context: Context[RefinerJob],
    question: str,
    *,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="REFINER: give the feedback yourself.")
    ] = False,
    endpoint: Annotated[
        str | None,
        typer.Option(help="REFINER: its frozen generator's server, which gets REFINE_API_KEY."),
    ] = None,
) -> str | None:
    context = replace(context, job=_with_server(context.job, endpoint))
    try:
        return (converse if interactive else answer)(context, question)
    except KeyRefusedError:
        if endpoint or not context.job.generator:
            raise
        raise InputError(
            f"{context.job.generator.url} asks for a key, and an address from a stored run "
            f"gets none. If you trust it, put its key in {API_KEY}, and name it with --endpoint."
        ) from None


def _with_server(job: RefinerJob, url: str | None) -> RefinerJob:
    """Whoever wrote run.json chose its address and its variable, so neither decides on a key."""
    if (generator := job.generator) and generator.url:
        own = {"url": url, "api_key_env": API_KEY} if url else {"api_key_env": None}
        changed = generator.parse(generator.model_dump() | own, "--endpoint")
        return job.model_copy(update={"generator": changed})
    if url:
        raise InputError("This run has no served generator. Leave out --endpoint.")
    return job


def answer(context: Context[RefinerJob], question: str) -> str:
    job, verifier = context.job, Verifier(context.job.task)
    models = Models(context, verifier, kept=False)
    with open_generator(context, models) as write, models.critic(greedy(job)) as critic:
        [first] = write([Request(question)])
        [own] = repair(verifier, [question], [first.text], write, critic, job.audit.rounds)
    return _text([("Problem", verifier.show(question)), *transcript(verifier, question, own)])


def converse(context: Context[RefinerJob], question: str) -> None:
    """A person takes the critic's place, for as many rounds as they like."""
    verifier, tries = Verifier(context.job.task), list[Try]()

    def person(attempts: Sequence[Attempt]) -> list[Feedback]:
        print("Feedback: ", end="", file=sys.stderr, flush=True)
        said = verifier.wording.parse(sys.stdin.readline().strip() or "No hint")
        if said.mistakes is not None:
            return [verifier.wording.render(said.mistakes)]
        if not context.job.generator:
            logger.warning(
                "The generator was trained only on the forms above, and may ignore this."
            )
        return [Feedback(said.text, (Mistake("in a person's own words"),))]

    with open_generator(context, Models(context, verifier, kept=False)) as write:

        def write_aloud(requests: Sequence[Request]) -> Sequence[Try]:
            for each in (written := write(requests)):
                print(_text(try_lines(verifier, question, len(tries), each.text)), flush=True)
                tries.append(each)
            return written

        forms = "".join(f"\n  {form}" for form in verifier.wording.forms)
        logger.info(
            f"Give feedback in these forms, with | between several. An empty line ends.{forms}"
        )
        print(_text([("Problem", verifier.show(question))]))
        [first] = write_aloud([Request(question)])
        repair(verifier, [question], [first.text], write_aloud, person, sys.maxsize, False)


def _text(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label}: {text}" for label, text in lines)
