"""Writes that are either whole or absent after a crash, and hashes to prove it."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from refine_core.errors import InputError
from refine_core.telemetry import life


def is_draft(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")


_LINE_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def _draft(path: Path) -> Path:
    # A digest, since a name of the greatest length could not be made any longer.
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.partial")


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a draft file that takes the place of `path` once the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    with new_file(path) as file:
        file.write(encode(text))


def encode(text: str) -> bytes:
    """A lone surrogate, which JSON input can carry, goes back out as its JSON escape."""
    return text.encode(errors="backslashreplace")


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with new_file(path) as file:
        file.writelines(encode(json_line(row)) for row in rows)


def json_line(row: Mapping[str, Any]) -> str:
    return _LINE_ENCODER.encode(row) + "\n"


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Read a file that `write_jsonl` wrote. Users' files go through `data.readers`."""
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sha256(path: Path) -> str:
    life.mark()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder that takes the place of `path` once the block ends well."""
    draft = _draft(path)
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            flush(file)
        remove(path)
        draft.rename(path)
    finally:
        remove(draft)


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def output_folder(location: str | Path) -> Path:
    """Return the local folder that `location` names, if it is one or could be made."""
    if "://" in str(location):
        raise InputError(
            f"Output {location} is of an unknown kind. Give a folder or s3://BUCKET/PATH."
        )
    path = Path(location).expanduser().absolute()
    existing = next(part for part in (path, *path.parents) if part.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot use {location} as output: {existing} is a file. Pick a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {existing}. Pick another output folder.")
    return path


@contextmanager
def locked(folder: Path, name: str | None = None) -> Iterator[int]:
    """Hold the folder's lock, and yield its descriptor. It ends with the last holder's life."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to {name or folder}. Wait for it, or pick another output."
            ) from None
        yield file.fileno()


@contextmanager
def file_lock(lock: Path) -> Iterator[None]:
    """Wait until no other process or thread is in a block with this lock."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
