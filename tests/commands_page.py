"""Writes docs/commands.md from the commands: `python -m tests.commands_page`."""

import typer

from refine_core.cli.main import COMMANDS, app, load_command
from tests.helpers import ROOT

PAGE = ROOT / "docs/commands.md"


def commands():
    yield "refine", typer.main.get_command(app)
    for name in COMMANDS:
        inner = getattr(command := load_command(name), "commands", {"": command})
        yield from ((f"refine {name} {part}".strip(), own) for part, own in inner.items())


def render():
    text = "# Commands\n\nThis page is generated from the commands, as `--help` is.\n"
    for name, command in commands():
        context = typer.Context(command, info_name=name)
        usage = [part for part in command.collect_usage_pieces(context) if part != "[OPTIONS]"]
        text += f"\n## `{' '.join([name, *usage])}`\n\n{command.help}\n"
        records = [
            own.get_help_record(context)
            for own in command.params
            if own.help or own.opts[0].startswith("-")
        ]
        rows = [(f"`{a}`".replace("|", "\\|"), " ".join(b.split())) for a, b in records]
        if rows:
            text += "\n| Argument | Meaning |\n|---|---|\n" + "".join(
                f"| {a} | {b} |\n" for a, b in rows
            )
    return text


if __name__ == "__main__":
    PAGE.write_text(render())
