"""`refine export`."""

from typing import Annotated

import typer

from refine_core.runs.export.contents import Dtype
from refine_core.runs.export.exporter import export_run


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output.")],
    output: Annotated[
        str, typer.Option(metavar="DIR", help="A new or empty folder, or s3://BUCKET/PATH.")
    ],
    stage: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default, the one that makes the job's final model."),
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the weights. A run stores fp32.")] = "fp32",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the PEFT adapter of a LoRA stage.")
    ] = False,
    base_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="With --adapter, the name by which others can load its base."
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that ships with the model.")
    ] = False,
) -> None:
    """Write a model or a PEFT adapter for others to load, with a card from its audit."""
    print(
        export_run(
            run,
            output,
            stage=stage,
            dtype=dtype,
            adapter=adapter,
            base_model=base_model,
            trust_remote_code=trust_remote_code,
        )
    )
