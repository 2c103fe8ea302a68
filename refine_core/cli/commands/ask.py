"""`refine ask`. Its options are the keyword-only parameters of the methods' own `ask`."""

from inspect import signature
from typing import Annotated, Any

import typer

from refine_core.context import Context
from refine_core.errors import InputError
from refine_core.methods.registry import (
    load_method,
    model_stage,
    options_of,
    own_methods,
    put_question,
)
from refine_core.runs.record import RunRecord
from refine_core.stages.base import is_own_audit
from refine_core.storage.workspace import Workspace

# The options are parsed before the run is read, so another package's would mean importing it.
_OPTIONS = {n: x for method in own_methods().values() for n, x in options_of(method.ask).items()}


def ask(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's output.")],
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    **options: Any,
) -> None:
    """Put a question to the model that a run trained."""
    if not (question.strip() or options.get("row")):
        raise InputError("The question is empty. Write it in quotes after the run's folder.")
    workspace = Workspace.at(run)
    record = RunRecord.read(workspace)
    training = [name for name in [*record.stages][:-1] if not is_own_audit(name)]
    if unfinished := [name for name in training if record.stages[name].state != "done"]:
        raise InputError(f"{run} has not finished its stage {unfinished[0]}. Run its job again.")
    method = load_method((job := record.stored_job()).method)
    given = {name: value for name, value in options.items() if value != _OPTIONS[name].default}
    context = Context(job, workspace, model_stage(job))
    if (answer := put_question(method.ask, job.method, context, question, given)) is not None:
        print(answer)


*_ARGUMENTS, _ = signature(ask).parameters.values()
ask.__signature__ = signature(ask).replace(parameters=[*_ARGUMENTS, *_OPTIONS.values()])  # type: ignore[attr-defined]
