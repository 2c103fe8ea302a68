"""`refine data`."""

from typing import Annotated

import typer

from refine_core.storage import transfer
from refine_core.telemetry.progress import say

app = typer.Typer(help="Copy files to and from S3.", no_args_is_help=True, rich_markup_mode=None)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that are there with other content.")
]


@app.command()
def push(
    source: Annotated[str, typer.Argument(metavar="PATH", help="A file or a folder.")],
    target: Annotated[str, typer.Argument(metavar="URI", help="s3://BUCKET/PATH")],
    overwrite: Overwrite = False,
) -> None:
    """Upload a file, or a folder's contents. A file keeps its name if URI ends in a slash."""
    _report(transfer.push(source, target, overwrite))


@app.command()
def pull(
    source: Annotated[str, typer.Argument(metavar="URI", help="s3://BUCKET/PATH")],
    target: Annotated[str, typer.Argument(metavar="PATH", help="Where it goes.")],
    overwrite: Overwrite = False,
) -> None:
    """Download a file, or a folder's contents. A file keeps its name if PATH is a folder."""
    _report(transfer.pull(source, target, overwrite))


def _report(done: transfer.Transfer) -> None:
    same = f"; {done.unchanged} were there already" if done.unchanged else ""
    say(f"Copied {done.copied} file{'s' * (done.copied != 1)} ({done.size / 1e6:,.1f} MB){same}.")
    print(done.target)
