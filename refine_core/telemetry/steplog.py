"""metrics.jsonl and its kin: lines that belong to a training step."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refine_core.storage.files import json_line, write_text


class StepLog:
    """Appends JSON lines. Opening it forgets the steps after `resume_step`, which will rerun."""

    def __init__(self, path: Path, resume_step: int) -> None:
        self._path = path
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        kept = [line.decode() + "\n" for line in lines if json.loads(line)["step"] <= resume_step]
        write_text(path, "".join(kept))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        row = {"step": step} | {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values.items()
        }
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json_line(row))
            file.flush()
            os.fsync(file.fileno())
