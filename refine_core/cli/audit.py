"""`refine audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from refine_core.audit.run import audit_into, respond
from refine_core.audit.settings import Audit
from refine_core.cli.options import Columns, source_from
from refine_core.cli.show import show_report
from refine_core.config import Endpoint, Engine
from refine_core.data.layouts import read_problem
from refine_core.data.sources import load_eval, load_responses
from refine_core.errors import InputError
from refine_core.inference.connect import connect
from refine_core.storage.journal import UNKEPT
from refine_core.storage.workspace import Workspace


def _option(help: str, **bounds: Any) -> Any:
    return typer.Option(help=help, show_default=False, **bounds)


def _setting(name: str) -> Any:
    field = Audit.model_fields[name]
    default = "" if field.default in (None, False) else f" Default: {field.default}."
    return _option(f"{field.description}{default}")


def audit(
    output: Annotated[str, _option("A folder or s3://BUCKET/PATH for the report.")],
    responses: Annotated[str | None, _option("A file of responses to audit.")] = None,
    model: Annotated[str | None, _option("A model to audit, local or served.")] = None,
    data: Annotated[str | None, _option("The problems to ask it.")] = None,
    endpoint: Annotated[str | None, _option("Its OpenAI-compatible server.")] = None,
    columns: Columns = None,
    group_by: Annotated[str | None, _setting("group_by")] = None,
    rules: Annotated[str | None, _setting("rules")] = None,
    samples: Annotated[int | None, _setting("samples")] = None,
    max_tokens: Annotated[int | None, _setting("max_tokens")] = None,
    temperature: Annotated[float | None, _setting("temperature")] = None,
    top_p: Annotated[float | None, _setting("top_p")] = None,
    batch_size: Annotated[int | None, _setting("batch_size")] = None,
    ask_confidence: Annotated[bool | None, _setting("ask_confidence")] = None,
    max_eval: Annotated[int | None, _option("Row limit, by a seeded sample.", min=1)] = None,
    seed: Annotated[int, _option("Of that sample and the responses.", min=0, max=2**32 - 1)] = 0,
    engine: Annotated[
        Engine, _option("What runs a local model; vLLM on a GPU by default.")
    ] = "auto",
    trust_remote_code: Annotated[bool, _option("Run code that ships with the model.")] = False,
) -> None:
    """Measure a file of responses, a local model, or a model behind an endpoint."""
    sampling = _given(
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        batch_size=batch_size,
        ask_confidence=ask_confidence,
    )
    settings = Audit.parse(sampling | _given(group_by=group_by, rules=rules), "refine audit")
    workspace = Workspace.for_output(output)
    _protect(responses or data, workspace)
    if responses:
        if unused := sampling | _given(
            model=model, data=data, endpoint=endpoint, max_eval=max_eval
        ):
            flag = next(iter(unused)).replace("_", "-")
            raise InputError(f"--{flag} is for asking a model. Leave it out with --responses.")
        rows, subject = load_responses(source_from(responses, columns)), Path(responses).name
    elif model and data:
        target = {"model": model, "url": endpoint, "concurrency": settings.batch_size}
        problems = load_eval([source_from(data, columns)], read_problem, seed, max_eval)
        how = {"trust_remote_code": trust_remote_code, "engine": engine}
        with connect(Endpoint.parse(target, "refine audit"), UNKEPT, **how) as generator:
            rows, subject = respond(generator, problems, settings, seed, "responses"), model
    else:
        raise InputError("Give --responses FILE, or else both --model and --data.")
    show_report(audit_into(workspace, rows, subject, settings), workspace.store.uri("report.html"))


def _given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _protect(source: str | None, workspace: Workspace) -> None:
    written = Path(workspace.store.uri("responses.jsonl"))
    if source and Path(source).expanduser().resolve() == written.resolve():
        raise InputError(f"The audit would overwrite its input, {source}. Pick another --output.")
