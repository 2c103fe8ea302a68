"""Writes that are either whole or absent after a crash, and hashes to prove it."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from refine_core.errors import InputError


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    # A lone surrogate, which JSON input can carry, goes back out as its JSON escape.
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json_line(row) for row in rows))


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Read a file that `write_jsonl` wrote. Users' files go through `data.readers`."""
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder that takes the place of `path` once the block ends well."""
    draft = path.with_name(f".{path.name}.partial")
    remove(draft)
    draft.mkdir(parents=True)
    yield draft
    remove(path)
    draft.rename(path)


def output_folder(location: str | Path) -> Path:
    """Return the local folder that `location` names, if it is one or could be made."""
    if "://" in str(location):
        raise InputError(f"Output {location} is not a local folder. Give a path on this machine.")
    path = Path(location).expanduser().absolute()
    existing = next(part for part in (path, *path.parents) if part.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot use {location} as output: {existing} is a file. Pick a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {existing}. Pick another output folder.")
    return path


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Hold the folder's lock, and yield its descriptor. It ends with the last holder's life."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to {folder}. Wait for it, or pick another output."
            ) from None
        yield file.fileno()
