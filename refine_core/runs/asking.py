"""Putting a question to the model that a run trained."""

from collections.abc import Mapping
from typing import Any

from refine_core.context import Context
from refine_core.errors import RefineError
from refine_core.methods.registry import load_method, model_stage, put_question
from refine_core.runs.launch.child import answer, spawned
from refine_core.runs.launch.failures import Failure
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace


def ask_run(
    run: str, question: str, options: Mapping[str, Any], stage: str | None = None
) -> str | None:
    """`options` are keyword-only parameters of the method's `ask`. `stage` is a pipeline's."""
    record = RunRecord.read(workspace := Workspace.at(run))
    record.require_done([stage] if stage else record.training_stages, run)
    method = load_method((job := record.stored_job()).method)
    context = Context(job, workspace, stage or model_stage(job))
    return put_question(method.ask, job.method, context, question, options)


def ask_apart(run: str, question: str, options: Mapping[str, Any], stage: str | None) -> str | None:
    """In a process of its own, since tools take its main thread, its loop and its random state."""
    request = {"run": run, "question": question, "options": options, "stage": stage}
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
