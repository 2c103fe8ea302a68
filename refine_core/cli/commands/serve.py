"""`refine serve`."""

from typing import Annotated

import typer

from refine_core.config.job import Engine
from refine_core.serving.engines import Server


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub name, a folder or s3://BUCKET/PATH. With --abstain, a run or its model.",
        ),
    ],
    more: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENT...]", help="For the engine."),
    ] = None,
    abstain: Annotated[
        bool,
        typer.Option(
            "--abstain", help="Sample as the audit did, and answer only where its guarantee holds."
        ),
    ] = False,
    name: Annotated[
        str | None, typer.Option(help="What requests call it; MODEL by default.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="`auto` is vLLM if it is installed.")] = "auto",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535)] = 8000,
) -> None:
    """Serve a model over the OpenAI API, with the key in REFINE_API_KEY if that is set."""
    server = Server(model, name or model, host, port, more or ())
    (server.run_abstaining if abstain else server.run)(engine)
