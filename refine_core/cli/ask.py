"""`refine ask`."""

from typing import Annotated

import typer

from refine_core.errors import InputError
from refine_core.methods.registry import METHODS
from refine_core.runs.record import RunRecord
from refine_core.stages import Context
from refine_core.storage.workspace import Workspace


def ask(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's output.")],
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    interactive: Annotated[
        bool, typer.Option("--interactive", help="REFINER: give the feedback yourself.")
    ] = False,
) -> None:
    """Put a question to the model that a run trained."""
    if not question.strip():
        raise InputError("The question is empty. Write it in quotes after the run's folder.")
    workspace = Workspace.at(run)
    record = RunRecord.read(workspace)
    *training, _audit = record.stages
    if unfinished := [name for name in training if record.stages[name].state != "done"]:
        raise InputError(f"{run} has not finished its stage {unfinished[0]}. Run its job again.")
    job = record.stored_job()
    method, context = METHODS[job.method], Context(job, workspace, training[-1])
    if not interactive:
        print(method.ask(context, question))
    elif method.converse:
        method.converse(context, question)
    else:
        raise InputError(f"`method: {job.method}` takes no feedback. Leave out --interactive.")
