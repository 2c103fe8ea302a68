"""The one interface to stored files, and its form for a local folder."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from refine_core.errors import InputError
from refine_core.storage.files import is_draft, new_file, remove


@dataclass(frozen=True)
class Entry:
    size: int
    version: str
    """Changes whenever the content does."""


class Store(Protocol):
    """Files under keys such as `sft/model/config.json`. Each is either whole or absent."""

    def uri(self, key: str = "") -> str: ...

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes) -> None: ...

    def upload(self, path: Path, key: str) -> Entry: ...

    def download(self, key: str, path: Path) -> Entry | None:
        """Return None, and leave `path` alone, if there is no such file."""
        ...

    def list(self, key: str) -> dict[str, Entry]:
        """Return the file of that key, or all files below it."""
        ...

    def delete(self, key: str) -> None:
        """Delete what `list` returns."""
        ...


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def is_plain_path(key: str) -> bool:
    return not key or {"", ".", ".."}.isdisjoint(key.split("/"))


def is_utf8(name: str) -> bool:
    """Python keeps other bytes of a name as lone surrogates, which S3 cannot take."""
    return name.encode(errors="replace").decode() == name


def inside(folder: Path, key: str) -> Path:
    """Return a key's place in a folder. A bucket may hold keys that would lead out of it."""
    if not is_plain_path(key):
        raise InputError(f"The stored name {key!r} cannot be a file's name. Rename or delete it.")
    return folder / key


def files_in(path: Path) -> list[Path]:
    """The file itself, or all finished files below the folder."""
    found = [path] if path.is_file() else []
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not is_draft(name)]
        found += [Path(parent, name) for name in names if not is_draft(name)]
    return sorted(found)


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def uri(self, key: str = "") -> str:
        return str(self._folder / key)

    def read(self, key: str) -> bytes | None:
        try:
            return inside(self._folder, key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, key: str, content: bytes) -> None:
        with new_file(inside(self._folder, key)) as file:
            file.write(content)

    def upload(self, path: Path, key: str) -> Entry:
        return _copy(path, inside(self._folder, key))

    def download(self, key: str, path: Path) -> Entry | None:
        source = inside(self._folder, key)
        return _copy(source, path) if source.is_file() else None

    def list(self, key: str) -> dict[str, Entry]:
        paths = files_in(inside(self._folder, key))
        return {path.relative_to(self._folder).as_posix(): _entry(path) for path in paths}

    def delete(self, key: str) -> None:
        remove(inside(self._folder, key))


def _copy(source: Path, target: Path) -> Entry:
    with source.open("rb") as content, new_file(target) as file:
        shutil.copyfileobj(content, file)
    return _entry(target)


def _entry(path: Path) -> Entry:
    found = path.stat()
    return Entry(found.st_size, str(found.st_mtime_ns))
