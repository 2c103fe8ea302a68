"""`refine ask`."""

from typing import Annotated

import typer

from refine_core.config.environment import API_KEY
from refine_core.config.job import Endpoint, Job
from refine_core.context import Context
from refine_core.errors import InputError
from refine_core.generation.api_keys import KeyRefusedError
from refine_core.methods.registry import METHODS
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace


def ask(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's output.")],
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    interactive: Annotated[
        bool, typer.Option("--interactive", help="REFINER: give the feedback yourself.")
    ] = False,
    bad: Annotated[bool, typer.Option("--bad", help="Hindsight: ask for a bad answer.")] = False,
    rounds: Annotated[
        int, typer.Option(min=1, help="Hindsight: answers in all, each to outdo the last.")
    ] = 1,
    endpoint: Annotated[
        str | None,
        typer.Option(help="REFINER: its frozen generator's server, which gets REFINE_API_KEY."),
    ] = None,
) -> None:
    """Put a question to the model that a run trained."""
    if not question.strip():
        raise InputError("The question is empty. Write it in quotes after the run's folder.")
    workspace = Workspace.at(run)
    record = RunRecord.read(workspace)
    *training, _audit = record.stages
    if unfinished := [name for name in training if record.stages[name].state != "done"]:
        raise InputError(f"{run} has not finished its stage {unfinished[0]}. Run its job again.")
    job = _with_server(record.stored_job(), endpoint)
    method, context = METHODS[job.method], Context(job, workspace, training[-1])
    is_steered = bad or rounds > 1
    if interactive and not method.converse:
        raise InputError(f"`method: {job.method}` takes no feedback. Leave out --interactive.")
    if is_steered and not method.steer:
        raise InputError(f"`method: {job.method}` has no markers. Leave out --bad and --rounds.")
    try:
        if interactive and method.converse:
            method.converse(context, question)
        elif is_steered and method.steer:
            print(method.steer(context, question, bad, rounds))
        else:
            print(method.ask(context, question))
    except KeyRefusedError:
        if endpoint:
            raise
        raise InputError(
            f"{record.job['generator']['url']} asks for a key, and an address from a stored run "
            f"gets none. If you trust it, put its key in {API_KEY}, and name it with --endpoint."
        ) from None


def _with_server(job: Job, url: str | None) -> Job:
    """Whoever wrote run.json chose its address and its variable, so neither decides on a key."""
    generator: Endpoint | None = getattr(job, "generator", None)
    if generator and generator.url:
        own = {"url": url, "api_key_env": API_KEY} if url else {"api_key_env": None}
        changed = generator.parse(generator.model_dump() | own, "--endpoint")
        return job.model_copy(update={"generator": changed})
    if url:
        raise InputError("This run has no served generator. Leave out --endpoint.")
    return job
