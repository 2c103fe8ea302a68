"""The command's arguments and exit code."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from eval.gpu_check.checks import PARTS
from eval.gpu_check.models import REAL, TINY
from eval.gpu_check.report import run_parts


def main(
    parts: Annotated[list[str] | None, typer.Argument(help="By default all.")] = None,
    output: Annotated[Path, typer.Option(help="For the JSON and logs.")] = Path("runs/gpu-check"),
    size: Annotated[
        Literal["auto", "real", "tiny"], typer.Option(help="`auto` is real on a GPU.")
    ] = "auto",
    minutes: Annotated[float, typer.Option(min=0, help="The most that a part may take.")] = 9,
    skips: Annotated[bool, typer.Option(help="Whether a check may lack a package.")] = True,
) -> None:
    """Check that Refine works on this machine's GPU, with no network and no model files."""
    if unknown := [name for name in parts or () if name not in PARTS]:
        known = ", ".join(PARTS)
        print(f"Error: There is no part {unknown[0]!r}. Choose from {known}.", file=sys.stderr)
        raise typer.Exit(2)
    is_real = size == "real" or (size == "auto" and torch.cuda.is_available())
    chosen = {name: PARTS[name] for name in parts or PARTS}
    file = output / f"{'+'.join(chosen) if parts else 'all'}.json"
    results = run_parts(chosen, REAL if is_real else TINY, 60 * minutes, file)
    allowed = ("passed", "skipped") if skips else ("passed",)
    raise typer.Exit(int(any(result.outcome not in allowed for result in results)))


def run() -> None:
    """A signal must unwind the stack, or the command under way would keep the GPU."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    typer.run(main)
