"""What `audit`, `compare` and `check-judge` share: options, the judge, and how they end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from refine_core.audit.gates import enforce
from refine_core.audit.report import folder
from refine_core.audit.report.page.render import PAGE
from refine_core.audit.report.schema import Report
from refine_core.cli.show import show_report
from refine_core.config.job import Engine, Settings
from refine_core.errors import InputError
from refine_core.judges.judge import Judge, machine_cache
from refine_core.judges.settings import JudgeSettings
from refine_core.models.names import check_model_name
from refine_core.storage.journal import Journal
from refine_core.storage.workspace import Workspace


def option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **more)


def setting(section: type[Settings], name: str, *names: str, **more: Any) -> Any:
    field = section.model_fields[name]
    default = "" if field.default in (None, False, []) else f" Default: {field.default}."
    return option(f"{field.description}{default}", *names, **more)


ReportOutput = Annotated[str, option("A folder or s3://BUCKET/PATH for the report.")]
Gates = Annotated[
    list[str] | None,
    option(
        "Exit with 3 unless the whole interval meets it: 'accuracy>=0.6'.", "--gate", metavar="EXPR"
    ),
]
JudgeModel = Annotated[str | None, option("A model that judges, local or served.", "--judge")]
JudgeUrl = Annotated[str | None, option("The judge's OpenAI-compatible server.")]
JudgeKeys = Annotated[
    list[str] | None,
    option("A key of a job's `judge`, such as max_tokens=512.", "--judge-set", metavar="KEY=VALUE"),
]
JudgeCache = Annotated[
    str | None, option("A folder or s3:// place for its replies, instead of this machine's cache.")
]
LocalEngine = Annotated[Engine, option("What runs a local model; vLLM on a GPU by default.")]
RemoteCode = Annotated[bool, option("Run code that ships with a model.")]


def judge_from(
    model: str | None, url: str | None, keys: list[str] | None, cache: str | None, **how: Any
) -> Judge | None:
    """`how` are fields of a local judge's `ModelSpec`."""
    if not model:
        if url or keys or cache:
            raise InputError("The judge's options need the judge's name. Add --judge MODEL.")
        return None
    pairs = [key.partition("=") for key in keys or []]
    if not all(name and value for name, _, value in pairs):
        raise InputError("Write --judge-set as key=value, such as max_tokens=512.")
    values = {name: None if value == "null" else value for name, _, value in pairs}
    values |= given(model=model, url=url)
    settings = JudgeSettings.parse(values, "the judge")
    if not settings.url:
        check_model_name(settings.model)
    store = Workspace.for_output(cache).store if cache else machine_cache(settings)
    return Judge(settings, store, how)


def given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def conclude(
    workspace: Workspace, report: Report, written: Sequence[Path], journal: Journal | None = None
) -> None:
    folder.store(workspace, written)
    if journal:
        workspace.store.delete(journal.key)
    show_report(report, workspace.store.uri(PAGE))
    enforce(report.gates)
