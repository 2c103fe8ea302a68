"""metrics.jsonl and its kin: lines that belong to a training step."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refine_core.storage.files import encode, json_line, new_file


class StepLog:
    """Appends JSON lines to those that a checkpoint kept, so that no step is there twice."""

    def __init__(self, path: Path, kept: Path | None) -> None:
        self.path = path
        with new_file(path) as file:
            file.write(kept.read_bytes() if kept else b"")

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        row = {"step": step} | {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values.items()
        }
        with self.path.open("ab") as file:
            file.write(encode(json_line(row)))
