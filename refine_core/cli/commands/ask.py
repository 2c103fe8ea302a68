"""`refine ask`. Its options are the keyword-only parameters of the methods' own `ask`."""

from inspect import signature
from typing import Annotated, Any

import typer

from refine_core.errors import InputError
from refine_core.methods.registry import options_of, own_methods
from refine_core.runs.asking import ask_run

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
    given = {name: value for name, value in options.items() if value != _OPTIONS[name].default}
    if (answer := ask_run(run, question, given)) is not None:
        print(answer)


*_ARGUMENTS, _ = signature(ask).parameters.values()
ask.__signature__ = signature(ask).replace(parameters=[*_ARGUMENTS, *_OPTIONS.values()])  # type: ignore[attr-defined]
