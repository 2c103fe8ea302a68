"""Copying users' files and folders to and from S3. Nothing is replaced unasked."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from refine_core.errors import InputError
from refine_core.storage.files import output_folder
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import Entry, inside, is_utf8, join
from refine_core.telemetry.progress import Progress

if TYPE_CHECKING:
    from refine_core.storage.s3 import S3Store


@dataclass(frozen=True)
class Transfer:
    target: str
    copied: int
    size: int
    unchanged: int


def push(source: str, target: str, overwrite: bool) -> Transfer:
    store, key = _open(target)
    path = Path(source).expanduser()
    if path.is_dir():
        paths = {join(key, file.relative_to(path).as_posix()): file for file in walk(path)}
    elif path.is_file():
        key = join(key, path.name) if target.endswith("/") or not key else key
        paths = {key: path}
    else:
        raise InputError(f"There is no file or folder {source}. Check the path.")
    if not paths:
        raise InputError(f"{source} holds no files. Name another folder.")
    stored = store.list(key)
    if stored and path.is_dir() == (key in stored):
        raise InputError(
            f"{target} is a {'file' if key in stored else 'folder'}, and {source} is not. Pick "
            "another address; to put a file into a folder, end the address with a slash."
        )
    for name in paths:
        if not is_utf8(name):
            raise InputError(f"The name of {paths[name]!r} is not UTF-8, as S3 asks. Rename it.")
    taken = {name: store.uri(name) for name in paths if name in stored}
    todo = _todo(store, paths, stored, taken, overwrite)
    return _copy(lambda name: store.upload(paths[name], name), todo, len(paths), store.uri(key))


def pull(source: str, target: str, overwrite: bool) -> Transfer:
    store, key = _open(source)
    if not (stored := store.list(key)):
        raise InputError(f"There is no {source}. Check the address.")
    path = Path(target).expanduser()
    if key in stored:
        if path.is_dir() or target.endswith("/"):
            path /= key.rpartition("/")[2]
        paths = {key: path}
    else:
        paths = {name: inside(path, name[len(key) + bool(key) :]) for name in stored}
    for folder in {file.parent for file in paths.values()}:
        output_folder(folder)
    taken = {name: str(file) for name, file in paths.items() if file.exists()}
    todo = _todo(store, paths, stored, taken, overwrite)
    return _copy(lambda name: store.download(name, paths[name]), todo, len(paths), str(path))


def _open(location: str) -> tuple["S3Store", str]:
    from refine_core.storage.s3 import S3Store

    asked = S3Store(location)
    return S3Store(f"s3://{asked.bucket}"), asked.root


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, as those of a hub model's folder must be."""
    if folder.resolve() in above:
        raise InputError(f"The link {folder} leads back to a folder above it. Remove it.")
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from walk(path, (*above, folder.resolve()))
        elif path.is_file() and os.access(path, os.R_OK):
            yield path
        else:
            raise InputError(f"{path} is not a file that can be read. Mend or remove it.")


def _todo(
    store: "S3Store",
    paths: Mapping[str, Path],
    stored: Mapping[str, Entry],
    taken: Mapping[str, str],
    overwrite: bool,
) -> list[str]:
    """Leave out what is there already, so that a copy that was cut short can be run again."""
    same = in_threads(lambda name: store.holds(name, stored[name], paths[name]), taken)
    differing = {name for name, is_same in zip(taken, same, strict=True) if not is_same}
    if differing and not overwrite:
        more = f", as are {len(differing) - 1} more files" if len(differing) > 1 else ""
        raise InputError(
            f"{taken[min(differing)]} is there with other content{more}. Nothing was copied. "
            "Pick another place, or give --overwrite."
        )
    return [name for name in paths if name not in taken or name in differing]


def _copy(copy: Callable[[str], Entry | None], names: list[str], of: int, to: str) -> Transfer:
    with Progress("files" if len(names) > 1 else None, len(names)) as progress:

        def one(name: str) -> int:
            if (entry := copy(name)) is None:
                raise InputError(f"{name} was deleted during the copy. Run it again.")
            progress.advance()
            return entry.size

        return Transfer(to, len(names), sum(in_threads(one, names)), of - len(names))
