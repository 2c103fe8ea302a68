"""`refine init` and `refine schema`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from refine_core.cli import sources
from refine_core.errors import InputError
from refine_core.methods.registry import method_names
from refine_core.runs.jobs.schema import job_schema
from refine_core.runs.jobs.starters import starter
from refine_core.storage.files import json_text, write_json, write_text

logger = logging.getLogger(__name__)

_SCHEMA = "refine-job.schema.json"


def init(
    method: Annotated[
        str,
        typer.Argument(
            metavar="METHOD",
            help=f"One of: {', '.join(method_names())}.",
            autocompletion=method_names,
        ),
    ],
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your rows, in place of built-in ones.")
    ] = None,
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write it here, with the schema for editors beside it."),
    ] = None,
) -> None:
    """Print a commented job file that runs on a CPU as it is."""
    options = (columns, ignored, encoding, decimal, sheet, skip_bad_rows)
    if any(options) and not data:
        raise InputError("--column and the other options of a file need the file. Add --data FILE.")
    source = sources.source_from(data, *options) if data else None
    try:
        text = starter(method, source)
    except InputError as error:
        raise InputError(str(error)[0].upper() + str(error)[1:]) from None
    if output is None:
        return print(text, end="")
    if output.exists():
        raise InputError(f"{output} is there already. Give another --output, or delete it.")
    write_json(output.with_name(_SCHEMA), job_schema())
    write_text(output, f"# yaml-language-server: $schema={_SCHEMA}\n{text}")
    return logger.info(f"Wrote {output}. Next: {shlex.join(['refine', 'check', str(output)])}")


def schema() -> None:
    """Print the JSON Schema of a job file, for editors."""
    print(json_text(job_schema()), end="")
