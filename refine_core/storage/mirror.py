"""Local copies of stored files, for the libraries that read and write only folders."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from refine_core.config.environment import scratch
from refine_core.errors import InputError
from refine_core.storage.files import file_lock, remove, write_json
from refine_core.storage.store import Entry, FolderStore, Store, files_in, inside
from refine_core.telemetry import life

T = TypeVar("T")
U = TypeVar("U")

_INDEX = ".copies.json"


def is_s3(location: str | Path) -> bool:
    return str(location).startswith("s3://")


def in_threads(work: Callable[[T], U], items: Iterable[T], threads: int = 4) -> list[U]:
    """Unlike an executor's, these threads do not keep a stopped process waiting."""

    def marked(item: T) -> U:
        result = work(item)
        life.mark()
        return result

    with ThreadPool(threads) as pool:
        return [*pool.imap(marked, items)]


class Mirror:
    """A store and a local folder of the same layout. For a folder store the two are one."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder
        self.is_remote = not isinstance(store, FolderStore)

    def pull(self, key: str) -> Path:
        """Make the local file or folder equal to the stored one, and return its path."""
        if not self.is_remote:
            return inside(self.folder, key)
        with self._index() as index:
            stored = self.store.list(key)
            wanted = {inside(self.folder, name) for name in stored}
            for stray in set(files_in(inside(self.folder, key))) - wanted:
                stray.unlink()

            def fetch(name: str) -> None:
                if index.get(name) != self._fingerprint(name, stored[name]):
                    if (self.folder / name).is_dir():
                        remove(self.folder / name)
                    entry = self.store.download(name, self.folder / name)
                    index[name] = self._fingerprint(name, entry)

            in_threads(fetch, stored)
        return self.folder / key

    def push(self, paths: Iterable[Path]) -> None:
        """Store local files under their own keys."""
        if not self.is_remote:
            return
        with self._index() as index:

            def send(path: Path) -> None:
                key = path.relative_to(self.folder).as_posix()
                index[key] = self._fingerprint(key, self.store.upload(path, key))

            in_threads(send, paths)

    def _fingerprint(self, key: str, entry: Entry | None) -> str:
        """Tells a copy that is still good from one that changed on either side."""
        with suppress(OSError):
            found = (self.folder / key).stat()
            return f"{entry and entry.version} {found.st_size} {found.st_mtime_ns}"
        return "absent"

    @contextmanager
    def _index(self) -> Iterator[dict[str, str]]:
        """The ranks of a machine take turns, so that only the first one downloads."""
        index: dict[str, str] = {}
        with file_lock(self.folder / ".copies.lock"):
            with suppress(FileNotFoundError, ValueError):
                index = json.loads((self.folder / _INDEX).read_bytes())
            try:
                yield index
            finally:
                known = {key: mark for key, mark in index.copy().items() if mark != "absent"}
                write_json(self.folder / _INDEX, known)


def scratch_folder(kind: str, uri: str) -> Path:
    """A folder for copies from `uri`. The same address on another server gets another one."""
    from refine_core.storage.connection import endpoint

    digest = hashlib.sha256(os.fsencode(f"{endpoint()} {uri}")).hexdigest()
    return scratch() / kind / f"{uri.rpartition('/')[2][:40]}-{digest[:12]}"


def local_path(location: str | Path) -> Path:
    """Return an input's path. One on S3 is downloaded first, unless its copy is up to date."""
    if not is_s3(location):
        return Path(location).expanduser()
    from refine_core.storage.s3 import S3Store

    asked = S3Store(str(location))
    parent, _, name = asked.uri().rpartition("/")
    if not asked.root:
        raise InputError(f"{location} is a whole bucket. Name a file or a folder in it.")
    path = Mirror(S3Store(parent), scratch_folder("inputs", asked.uri())).pull(name)
    if not files_in(path):
        raise InputError(f"There is no {location}. Check the address, or use `refine data push`.")
    return path
