"""A stage's checkpoints, in the store and on this machine, and the files that describe them."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from refine_core.errors import InputError
from refine_core.storage.files import encode, json_text, remove, sha256
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import inside
from refine_core.storage.workspace import Workspace

FOLDER = "checkpoints"
DRAFTS = ".trainer"
MANIFEST = "manifest.json"
FORMAT_VERSION = 2
"""Format 1 has the same manifest, over the files of transformers' Trainer. It still resumes."""
LOGS = ("metrics.jsonl", "samples.jsonl")
_RECEIPTS = "receipts"


class File(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(size=path.stat().st_size, sha256=sha256(path))

    def is_at(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.size and self == self.of(path)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    ranks: int
    deepspeed: str | None
    """The backend's layout, if DeepSpeed wrote the files. A resume needs the same one."""
    files: dict[str, File]


class Receipt(Manifest):
    """One rank's files. It is written after them, and goes once there is a manifest."""

    rank: int
    attempt: str
    """The same on all ranks, and new with each start: shards of two starts must not be mixed."""


M = TypeVar("M", bound=Manifest)


class CheckpointStore:
    def __init__(self, workspace: Workspace, stage: str) -> None:
        self.workspace, self.store, self._stage = workspace, workspace.store, stage
        self._root = f"{stage}/{FOLDER}"

    def key(self, step: int, name: str = "") -> str:
        return f"{self._root}/step-{step}/{name}".removesuffix("/")

    def uri(self, step: int) -> str:
        return self.store.uri(self.key(step))

    def path(self, step: int, name: str = "") -> Path:
        return inside(self.workspace.folder, self.key(step, name))

    def receipt_name(self, rank: int) -> str:
        return f"{_RECEIPTS}/rank-{rank}.json"

    def stored_steps(self) -> dict[int, bool]:
        """Newest first, each with whether it has a manifest."""
        keys = self.store.list(self._root)
        steps = _steps(key.removeprefix(f"{self._root}/").partition("/")[0] for key in keys)
        return {step: self.key(step, MANIFEST) in keys for step in steps}

    def local_steps(self) -> list[int]:
        return _steps(path.name for path in (self.workspace.folder / self._root).glob("step-*"))

    def local_receipts(self, step: int) -> list[Receipt]:
        paths = self.path(step, _RECEIPTS).glob("rank-*")
        return [*filter(None, (parse(Receipt, path.read_bytes(), str(path)) for path in paths))]

    def stored_receipt(self, step: int, rank: int) -> Receipt | None:
        key = self.key(step, self.receipt_name(rank))
        return parse(Receipt, self.store.read(key), self.store.uri(key))

    def manifests(self, token: str) -> list[Manifest]:
        """Those in the store, and this machine's receipts of what is still on its way there."""
        keys = (self.key(step, MANIFEST) for step in self.stored_steps())
        stored = filter(
            None, (parse(Manifest, self.store.read(k), self.store.uri(k)) for k in keys)
        )
        steps = self.local_steps() if self.workspace.has_files_of(self._stage, token) else []
        return [*stored, *(receipt for step in steps for receipt in self.local_receipts(step))]

    def upload(self, receipt: Receipt) -> None:
        def send(name: str) -> None:
            self.store.upload(self.path(receipt.step, name), self.key(receipt.step, name))

        if self.workspace.is_remote:
            self.workspace.check_owner()
            in_threads(send, receipt.files, 2)
            send(self.receipt_name(receipt.rank))

    def commit(self, receipts: Sequence[Receipt], keep: int) -> None:
        """Make the ranks' uploads a checkpoint. Older ones go only after that."""
        step = receipts[0].step
        files = {name: file for receipt in receipts for name, file in receipt.files.items()}
        # Also the receipts' format, which is an older one if an older Refine wrote the files.
        manifest = Manifest.model_validate(receipts[0].model_dump() | {"files": files})
        self.workspace.check_owner()
        self.store.write(self.key(step, MANIFEST), encode(json_text(manifest.model_dump())))
        self.store.delete(self.key(step, _RECEIPTS))
        # So that a run on S3 can be watched.
        for name in LOGS if self.workspace.is_remote else ():
            if self.path(step, name).exists():
                self.store.upload(self.path(step, name), f"{self._stage}/{name}")
        older = {old: whole for old, whole in self.stored_steps().items() if old < step}
        kept = [old for old, whole in older.items() if whole][: keep - 1]
        for old in older.keys() - kept:
            self.discard(old)

    def prune(self, keep: int) -> None:
        """Leave a finished stage its newest whole checkpoint.

        A second is only a spare for a resume. A job that asks to `keep` more wants them to stay.
        """
        steps = self.stored_steps()
        kept = [*islice(filter(self._is_whole, steps), keep if keep > 2 else 1)]
        # A deletion that was killed may have left a folder without files.
        emptied = [] if self.workspace.is_remote else self.local_steps()
        for step in {*steps, *emptied}.difference(kept):
            self.workspace.check_owner()
            self.discard(step)

    def _is_whole(self, step: int) -> bool:
        """By the files' sizes: their hashes would take a download."""
        key, stored = self.key(step, MANIFEST), self.store.list(self.key(step))
        manifest = parse(Manifest, self.store.read(key), self.store.uri(key))
        if manifest is None or manifest.step != step:
            return False
        sizes = {key: entry.size for key, entry in stored.items()}
        return all(sizes.get(self.key(step, n)) == file.size for n, file in manifest.files.items())

    def discard(self, step: int) -> None:
        self.store.delete(self.key(step, MANIFEST))
        self.store.delete(self.key(step))

    def drop_copies(self, is_doomed: Callable[[int], bool] = lambda _: True) -> None:
        """Free this machine's disk of what it kept for a store on S3."""
        for step in self.local_steps() if self.workspace.is_remote else ():
            if is_doomed(step):
                remove(self.path(step))


def _steps(names: Iterable[str]) -> list[int]:
    matches = (re.fullmatch(r"step-([1-9][0-9]*)", name) for name in names)
    return sorted({int(match[1]) for match in matches if match}, reverse=True)


def parse(kind: type[M], content: bytes | None, uri: str) -> M | None:
    """Return None if it is missing or damaged.

    The version is read first: a newer format would pass for damage, and so be deleted.
    """
    try:
        stored = json.loads(content or b"")
        if stored["format_version"] <= FORMAT_VERSION:
            return kind.model_validate(stored)
    except (ValueError, KeyError, TypeError):
        return None
    raise InputError(f"{uri} was written by a newer Refine. Upgrade to resume.")
