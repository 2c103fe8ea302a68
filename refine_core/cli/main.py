"""The `refine` command. A subcommand's module is imported only when it is called."""

import io
import logging
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from refine_core.config.authorities import trust_extra_authorities
from refine_core.errors import RefineError
from refine_core.signals import stop_on_sigterm
from refine_core.telemetry.messages import print_message

COMMANDS = {
    "demo": ("demo", "Train and audit a small model on built-in problems."),
    "init": ("init", "Write a commented job file for a method."),
    "data": ("data", "Inspect or convert a data file, or copy files to and from S3."),
    "check": ("check", "Find what would fail later, without training."),
    "run": ("run", "Run a job's stages, or resume them."),
    "ask": ("ask", "Put a question to the model that a run trained."),
    "export": ("export", "Write a run's model or adapter for others, with a card."),
    "serve": ("serve", "Serve a model over the OpenAI API."),
    "audit": ("audit", "Measure a file of responses, or a local or served model."),
    "compare": ("compare", "Report the paired differences between two audits."),
    "check-judge": ("check_judge", "Measure a judge against labelled pairs."),
    "grade": ("grade", "Print a verdict for each response."),
    "submit": ("cluster", "Check a job, and run or resume it on a cluster."),
    "status": ("cluster", "Say what a job on a cluster is doing, or why not."),
    "logs": ("cluster", "Print the log of a job on a cluster."),
    "cancel": ("cluster", "Stop a job on a cluster. Its run stays in the store."),
    "schema": ("init", "Print the JSON Schema of a job file, for editors."),
}
"""Each one's module, and its line in the list."""


def load_command(name: str) -> Any:
    module, summary = COMMANDS[name]
    own = getattr(import_module(f"refine_core.cli.commands.{module}"), name.replace("-", "_"))
    if not isinstance(holder := own, typer.Typer):
        holder = typer.Typer(rich_markup_mode=None, add_completion=False)
        holder.command(name)(own)
    command = typer.main.get_command(holder)
    command.name, command.help = name, command.help or summary
    return command


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            self.add_command(load_command(args[0]))
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("refine-core"))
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
        trust_extra_authorities()
        with stop_on_sigterm():
            app(prog_name="refine")
    except RefineError as error:
        print_message(logging.ERROR, str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        print_message(
            logging.ERROR, f"{error}. Check the path, the disk's space and its permissions."
        )
        sys.exit(RefineError.exit_code)
