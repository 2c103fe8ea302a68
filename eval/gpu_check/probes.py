"""The checks that look into a training process. They share one, since it is slow to start.

The command's own process is no place for them: it would keep a part of the GPU, and hand
DeepSpeed's variables to each later run.
"""

import json
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from eval.gpu_check import attention, sampling, steps
from eval.gpu_check.harness import Check, CheckFailedError, Figures, Harness, require
from eval.gpu_check.models import REAL, TINY, Size
from refine_core.errors import excerpt
from refine_core.storage.files import write_json


class Probe(NamedTuple):
    name: str
    run: Callable[[Path], Figures]
    """It gets a folder that all of them share."""
    needs: Sequence[str] = ()


def probes(size: Size) -> list[Probe]:
    found = [
        Probe("attention in one call", lambda _: attention.in_one_call(size.causal)),
        Probe("attention row by row", lambda _: attention.row_by_row(size.causal)),
        Probe("SFT is packed", steps.packed_sft),
        Probe("waits in an update", steps.update_waits),
        Probe("waits in scoring", steps.scoring_waits),
        Probe("waits in sampling", lambda _: sampling.sampling_waits()),
    ]
    # DeepSpeed must be the one to start the process group, which FSDP2 then uses too.
    for backend in ("plain", "zero2", "zero3", "zero3_offload", "fsdp"):
        needs = ["deepspeed"] * backend.startswith("zero")
        found += [
            Probe(f"fused AdamW: {backend}", partial(steps.fused_optimizer, backend), needs),
            Probe(f"sent in bf16: {backend}", partial(steps.sent_in_bf16, backend), needs),
        ]
    return found


def checks() -> list[Check]:
    return [Check(probe.name, partial(_outcome, probe.name), probe.needs) for probe in probes(TINY)]


def _outcome(name: str, on: Harness) -> Figures:
    """The first check runs them all."""
    if not (file := on.shared / "probes.json").exists():
        write_json(file, {})
        on.run(["-m", __name__, on.size.name, str(on.folder), str(file)])
    found = json.loads(file.read_bytes()).get(name, "its process ended before it did")
    require(not isinstance(found, str), found)
    return dict(found)


def run_probes(chosen: Sequence[Probe], folder: Path, file: Path) -> None:
    """Write each one's figures, or why it failed."""
    outcomes: dict[str, Any] = {}
    for probe in (each for each in chosen if all(map(find_spec, each.needs))):
        try:
            outcomes[probe.name] = probe.run(folder)
        except CheckFailedError as error:
            outcomes[probe.name] = str(error)
        except Exception as error:  # The others are still worth the machine.
            outcomes[probe.name] = f"{type(error).__name__}: {excerpt(str(error), 200)}"
            traceback.print_tb(error.__traceback__)
        write_json(file, outcomes)


if __name__ == "__main__":
    size_name, scratch, results = sys.argv[1:]
    run_probes(probes(REAL if size_name == REAL.name else TINY), Path(scratch), Path(results))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
