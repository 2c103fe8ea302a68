"""A reward model on HH-RLHF's human preferences, audited on unseen dialogues.

    REFINE_DATA_DIR=data python -m eval.experiments.reward_model --output runs/reward-model

It is the laptop job on other data. It can be stopped and run again.
"""

from pathlib import Path
from typing import Annotated

import typer

from eval.experiments.commands import ROOT, refine
from eval.experiments.preferences import write_dialogues
from refine_core import RefineError


def main(
    output: Annotated[Path, typer.Option(help="A folder.")],
    flags: Annotated[list[str] | None, typer.Argument(help="After --, for `refine run`.")] = None,
) -> None:
    paths = zip(("train", "eval"), write_dialogues(output / "data"), strict=True)
    data = [f"--set=data.{key}" for x, path in paths for key in (f"{x}={path}", f"max_{x}=null")]
    job = ROOT / "jobs/laptop/reward_model.yaml"
    refine("run", job, "--output", output / "run", *data, *flags or ())


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
