"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

from refine_core.config import Job, Source
from refine_core.errors import InputError
from refine_core.runs.jobs import load_job

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file.")]
Output = Annotated[
    str | None, typer.Option(help="A folder or s3://BUCKET/PATH, in place of the job's.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as sft.batch_size=8."),
]
Redo = Annotated[
    str | None, typer.Option(metavar="STAGE", help="Replace this stage and those after it.")
]
Nproc = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Ranks on this machine, one for each GPU.")
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="By default, kubectl's current one.")
]
PlatformName = Annotated[
    str | None,
    typer.Option("--platform", help="The release of refine-platform; `refine` by default."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="The column that holds a field."),
]


def job_from(path: Path, overrides: list[str] | None, output: str | None) -> Job:
    quoted = [] if output is None else [f"output={json.dumps(output, ensure_ascii=False)}"]
    return load_job(path, [*(overrides or []), *quoted])


def source_from(path: str, columns: list[str] | None) -> Source:
    pairs = [column.partition("=") for column in columns or []]
    if not all(field and name for field, _, name in pairs):
        raise InputError("Write --column as field=name, such as gold=target.")
    return Source.parse({"path": path, "columns": {f: name for f, _, name in pairs}}, "the file")
