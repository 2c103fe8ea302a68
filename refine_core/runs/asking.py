"""Putting a question to the model that a run trained."""

import json
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

from refine_core.context import Context
from refine_core.errors import InputError, RefineError
from refine_core.methods.registry import load_method, model_stage
from refine_core.runs.launch.child import answer, spawned
from refine_core.runs.launch.failures import Failure
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace


def options_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = signature(function).parameters
    return {name: own for name, own in parameters.items() if own.kind == own.KEYWORD_ONLY}


def ask_run(run: str, question: str, options: Mapping[str, Any]) -> str | None:
    """`options` are keyword-only parameters of the method's `ask`."""
    if not isinstance(question, str) or not (question.strip() or options.get("row")):
        raise InputError("The question is empty. Give it as text.")
    workspace = Workspace.at(run)
    method = load_method((job := RunRecord.read(workspace).stored_job()).method)
    if stray := [name for name in options if name not in options_of(method.ask)]:
        raise InputError(f"`method: {job.method}` has no such option. Leave out {stray[0]}.")
    if isinstance(row := options.get("row"), dict):
        options = {**options, "row": json.dumps(row)}
    return method.ask(Context(job, workspace, model_stage(job)), question, **options)


def ask_apart(run: str, question: str, options: Mapping[str, Any]) -> str | None:
    """In a process of its own, since tools take its main thread, its loop and its random state."""
    request = {"run": run, "question": question, "options": options}
    with spawned("the episode", __name__, request) as child:
        code, reply = child.process.wait(), child.reply()
    if "failure" in reply:
        raise Failure(**reply["failure"]).error()
    if not reply:
        raise RefineError(f"The episode crashed with status {code}. Its output is above.")
    return reply["answer"] and str(reply["answer"])


def _reply(**request: Any) -> dict[str, Any]:
    try:
        return {"answer": ask_run(**request)}
    except RefineError as error:
        return {"failure": vars(Failure.of(error))}


if __name__ == "__main__":
    answer(_reply)
