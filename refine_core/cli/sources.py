"""The options of every command that reads a data file."""

import re
from typing import Annotated, Any, Literal

import typer

from refine_core.config.job import GYM, Job, Source
from refine_core.errors import InputError
from refine_core.runs.jobs.yaml_files import parse_yaml


def _option(key: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=Source.model_fields[key].description, **more)


Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="The column that holds a field."),
]
Ignored = Annotated[list[str] | None, _option("ignore_columns", "--ignore-column", metavar="NAME")]
Encoding = Annotated[str | None, _option("encoding", metavar="NAME")]
DecimalMark = Annotated[Literal["point", "comma"] | None, _option("decimal")]
Sheet = Annotated[str | None, _option("sheet", metavar="NAME")]
SkipBadRows = Annotated[bool, _option("skip_bad_rows", "--skip-bad-rows")]
Scorer = Annotated[
    str | None, typer.Option(metavar="NAME", help=Job.model_fields["scorer"].description)
]


def source_from(
    path: str,
    columns: list[str] | None = None,
    ignored: list[str] | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    skip_bad_rows: bool = False,
) -> Source:
    pairs = [column.partition("=") for column in columns or []]
    if not all(field and equals for field, equals, _ in pairs):
        raise InputError("Write --column as field=name, such as gold=target.")
    values = _path_and_options(path) | {"columns": {field: name for field, _, name in pairs}}
    more = {
        "ignore_columns": ignored or [],
        "encoding": encoding,
        "decimal": decimal,
        "sheet": sheet,
    }
    return Source.parse(values | more | {"skip_bad_rows": skip_bad_rows}, "the file")


def _path_and_options(path: str) -> dict[str, Any]:
    """A task's options follow its name: `reasoning-gym:chain_sum:max_terms=2,max_digits=1`."""
    task, _, listed = path.removeprefix(GYM).partition(":")
    if not (path.startswith(GYM) and listed):
        return {"path": path}
    pairs = [pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", listed)]
    if not all(key and value for key, _, value in pairs):
        raise InputError(f"Write a task's options as {GYM}TASK:KEY=VALUE,KEY=VALUE.")
    options = {key: parse_yaml(value, f"the option {key}") for key, _, value in pairs}
    return {"path": GYM + task, "options": options}
