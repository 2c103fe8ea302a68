"""A `reasoning-gym:TASK` source as rows.

Another process makes them, with a fixed hash seed, since some tasks draw from sets of strings.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib import metadata
from typing import Any

from refine_core.config.job import GYM, Source
from refine_core.data.formats.rows import Origin, Row, numbered
from refine_core.data.remarks import remark
from refine_core.errors import InputError, RefineError, missing_extra
from refine_core.telemetry import life

COLUMN = "reasoning_gym"
"""It holds the task, the options and the number of a row's item, as JSON text."""
VERSION = "0.1.25"
"""The one whose scorers `tasks.py` guards."""
ITEM_SECONDS = 60
"""The CPU time in which an item must be made."""


def require_gym() -> None:
    try:
        version = metadata.version("reasoning-gym")
    except metadata.PackageNotFoundError:
        version = None
    if version != VERSION:
        raise missing_extra("gym", f"A task of reasoning-gym {VERSION}")


def gym_rows(source: Source, split: str, count: int, seed: int) -> Iterator[Row]:
    require_gym()
    request = json.dumps([source.path.removeprefix(GYM), source.options, split, count, seed])
    made = _made(request)
    if isinstance(made, str):
        raise InputError(f"{source.path}: {made}")
    if len(made) < count:
        remark(
            f"{source.path}: {len(made):,} distinct problems were found for the {split} split, "
            f"of {count:,} that were wanted. Widen the task's options for more."
        )
    return numbered(map(dict, made), Origin(source.path, source, [f"reasoning-gym {VERSION}"]))


@lru_cache(maxsize=8)
@life.own_limit()
def _made(request: str) -> list[dict[str, Any]] | str:
    """The rows, or why there are none."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "refine_core.data.gym.tasks"],
        input=request,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
    )
    if done.returncode == -signal.SIGPROF:
        return f"one problem took over {ITEM_SECONDS} s to make. Choose easier options."
    if done.returncode:
        raise RefineError(f"reasoning-gym's process ended with status {done.returncode}.")
    made: list[dict[str, Any]] | str = json.loads(done.stdout)
    return made
