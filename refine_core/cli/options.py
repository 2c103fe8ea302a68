"""Options that several commands share."""

import json
from typing import Annotated

import typer

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file, or a run's run.json.")]
Output = Annotated[
    str | None, typer.Option(help="A folder or s3://BUCKET/PATH, in place of the job's.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as sft.batch_size=8."),
]
Redo = Annotated[
    str | None,
    typer.Option(
        metavar="STAGE[:LABEL]",
        help="Replace this stage and those after it. It acts once for each label, then resumes.",
    ),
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


def overrides_of(overrides: list[str] | None, output: str | None) -> list[str]:
    quoted = [] if output is None else [f"output={json.dumps(output, ensure_ascii=False)}"]
    return [*(overrides or []), *quoted]
