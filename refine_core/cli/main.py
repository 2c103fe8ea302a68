"""The `refine` command."""

import io
import sys
from importlib.metadata import version as installed_version
from typing import Annotated

import typer

from refine_core.cli import (
    ask,
    audit,
    check,
    check_judge,
    cluster,
    compare,
    data,
    demo,
    grade,
    run,
    serve,
)
from refine_core.errors import RefineError
from refine_core.signals import stop_on_sigterm
from refine_core.telemetry.progress import say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, run.run, check.check, ask.ask, serve.serve):
    app.command()(command)
for measuring in (audit.audit, compare.compare, check_judge.check_judge, grade.grade):
    app.command()(measuring)
for remote in (cluster.submit, cluster.status, cluster.logs, cluster.cancel):
    app.command()(remote)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(installed_version("refine-core"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train language models to reason in ways that people can check, and then check them."""


def main() -> None:
    # Results hold users' and models' text, which a locale's own encoding may not be able to.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with stop_on_sigterm():
            app(prog_name="refine")
    except RefineError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        say(f"Error: {error}. Check the path, the disk's space and its permissions.")
        sys.exit(RefineError.exit_code)
