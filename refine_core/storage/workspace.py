"""A run's output: where it is stored, where this machine works on it, and who owns it."""

import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from refine_core.errors import InputError, RefineError
from refine_core.storage.files import locked, output_folder, remove, write_text
from refine_core.storage.lease import Lease, check_owner
from refine_core.storage.mirror import Mirror, is_s3, scratch_folder
from refine_core.storage.store import FolderStore

_TOKEN = ".token"
_LAST_WRITE_SECONDS = 3


class Workspace(Mirror):
    claim: str | None = None
    """This run's claim on an S3 output."""
    lock: int | None = None
    """The descriptor of the lock on `folder`, which the stages' processes share."""
    _lease: Lease | None = None

    @classmethod
    def at(cls, location: str | Path, node: int = 0) -> Self:
        """Open a run or an audit, without writing anything."""
        if not is_s3(location):
            folder = Path(location).expanduser().absolute()
            return cls(FolderStore(folder), folder)
        from refine_core.storage.s3 import S3Store

        store = S3Store(str(location))
        return cls(store, scratch_folder(f"runs-{node}" if node else "runs", store.uri()))

    @classmethod
    def for_output(cls, location: str | Path, node: int = 0) -> Self:
        """As `at`, if the place exists or could be made."""
        workspace = cls.at(location if is_s3(location) else output_folder(location), node)
        output_folder(workspace.folder)
        workspace.store.read(_TOKEN)  # Shows a wrong key or a missing bucket now.
        return workspace

    def check_writable(self) -> None:
        """Write a file, and delete it again: a key or a mount may allow only reading."""
        if self.is_remote:
            self.store.write(name := f".check-{secrets.token_hex(8)}", b"")
            return self.store.delete(name)
        existing = next(part for part in (self.folder, *self.folder.parents) if part.exists())
        try:
            with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
                file.write(b".")
        except OSError as error:
            raise InputError(
                f"Cannot write to {existing}: {error.strerror}. Pick another output folder."
            ) from None
        return None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Refuse a second live run on this output. A dead one is never in the way."""
        with locked(self.folder, self.store.uri()) as self.lock:
            if self.is_remote:
                self._lease = Lease(self.store, self.folder / ".claim")
                self.claim = self._lease.claim
            try:
                yield
            finally:
                if self._lease:
                    self.try_briefly(self._lease.release)

    def check_owner(self) -> None:
        if self.claim:
            check_owner(self.store, self.claim)

    def announce_stop(self) -> None:
        if self._lease:
            self._lease.announce_stop()

    def try_briefly(self, write: Callable[[], None]) -> None:
        """For the last writes of a run, which may be ending because the store or the disk fails."""

        def quietly() -> None:
            with suppress(RefineError, OSError):
                write()

        if connection := getattr(self.store, "connection", None):
            connection.stop_retrying()
        thread = threading.Thread(target=quietly, daemon=True)
        thread.start()
        thread.join(_LAST_WRITE_SECONDS if self.is_remote else None)

    def has_files_of(self, stage: str, token: str) -> bool:
        """Whether the stage's local folder belongs to it, and not to one that was redone since."""
        with suppress(FileNotFoundError):
            return not self.is_remote or (self.folder / stage / _TOKEN).read_text() == token
        return False

    def prepare(self, stage: str, token: str) -> None:
        if not self.has_files_of(stage, token):
            remove(self.folder / stage)
            write_text(self.folder / stage / _TOKEN, token)
        (self.folder / stage).mkdir(exist_ok=True)
