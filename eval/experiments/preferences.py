"""HH-RLHF's human preferences, split once for all experiments on them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refine_core.errors import InputError
from refine_core.storage.files import read_jsonl

_TRAINING_DIALOGUES = 1000
_MOST_USER_TURNS = 2


def write_dialogues(folder: Path) -> tuple[Path, Path]:
    """Short dialogues: those among the first 1,000 to train on and the rest to audit.

    One that opens as a training dialogue does is not audited.
    """
    rows = [*_read("hh_rlhf/train.jsonl"), *_read("hh_rlhf/test.jsonl")]
    train, rest = (
        [row for row in part if row["chosen"].count("\n\nHuman:") <= _MOST_USER_TURNS]
        for part in (rows[:_TRAINING_DIALOGUES], rows[_TRAINING_DIALOGUES:])
    )
    seen = {*map(_opening, train)}
    return _write(folder, train, [row for row in rest if _opening(row) not in seen])


def _opening(row: Any) -> tuple[str, ...]:
    return (*row["chosen"].partition("\n\nAssistant:")[0].lower().split(),)


def _read(name: str) -> list[Any]:
    if not (path := Path(os.environ.get("REFINE_DATA_DIR", ""), name)).is_file():
        raise InputError(f"Set REFINE_DATA_DIR to a folder that has {name}.")
    return [*read_jsonl(path)]


def _write(folder: Path, train: Sequence[Any], audited: Sequence[Any]) -> tuple[Path, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "train.jsonl", folder / "eval.jsonl"
    for path, rows in zip(paths, (train, audited), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths
