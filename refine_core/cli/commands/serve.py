"""`refine serve`."""

from typing import Annotated

import typer

from refine_core.config.job import Engine
from refine_core.serving.engines import Server


def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder or s3://BUCKET/PATH.")
    ],
    more: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENT...]", help="For the engine's own server."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What requests call it; MODEL by default.")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="`auto` is vLLM if it is installed.")] = "auto",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535)] = 8000,
) -> None:
    """Serve a model over the OpenAI API, with the key in REFINE_API_KEY if that is set."""
    Server(model, name or model, host, port, more or ()).run(engine)
