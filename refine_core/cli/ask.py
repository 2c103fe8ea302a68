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
    print(METHODS[job.method].ask(Context(job, workspace, training[-1]), question))
