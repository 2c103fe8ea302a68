"""Saving: training waits for the local files only. Hashes and uploads follow in the background."""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from refine_core.config.job import Checkpoint
from refine_core.distributed import RankGroup
from refine_core.errors import RefineError
from refine_core.retries import poll
from refine_core.storage.files import flush, remove, write_json
from refine_core.storage.store import files_in
from refine_core.telemetry import life, meter
from refine_core.training.checkpoints.store import CheckpointStore, File, Receipt

logger = logging.getLogger(__name__)

Writer = Callable[[Path], None]
"""Puts this rank's files into an empty folder. No two ranks may use one name."""


class Saver:
    """Every method but `abandon` must be called by all ranks together."""

    def __init__(
        self,
        checkpoints: CheckpointStore,
        rank_group: RankGroup,
        settings: Checkpoint,
        drafts: Path,
        deepspeed: str | None,
    ) -> None:
        self._checkpoints, self._rank_group, self._settings = checkpoints, rank_group, settings
        self._drafts, self._deepspeed = drafts / f"rank-{rank_group.ranks.rank}", deepspeed
        remove(self._drafts)
        self._attempt = rank_group.from_lead(lambda: secrets.token_hex(8))
        self._thread: threading.Thread | None = None
        self._failure: RefineError | None = None

    def save(self, step: int, write: Writer) -> bool:
        """Return False if the step is left out: training never waits for the network."""
        if not self._checkpoints.workspace.is_remote:
            self.settle()
        busy, failure = self._state()
        if busy or failure:
            logger.info(f"No checkpoint at step {step}: the one before it is not in the store yet.")
            return False
        self._write(step, write)

        def finish() -> None:
            receipt = self._seal(step)
            if self._rank_group.ranks.local == 0:
                self._checkpoints.drop_copies(lambda other: other < step)
            self._store(receipt)

        self._start(finish)
        return True

    def save_last(self, step: int, write: Writer) -> None:
        """Save a run that is ending. The local copy is whole even if the store never answers."""
        self._write(step, write)
        receipt = self._seal(step)
        if self.settle() is None:
            self._start(lambda: self._store(receipt))

    @life.polling()
    def settle(self) -> RefineError | None:
        """Wait until all that was saved is in the store, or return why it will not be."""
        while True:
            busy, failure = self._state()
            if failure or not busy:
                return failure
            time.sleep(0.02)

    def abandon(self) -> None:
        """This rank has failed. An upload that is under way may still become a checkpoint."""
        if self._thread:
            self._thread.join(self._settings.grace_seconds)

    def _state(self) -> tuple[bool, RefineError | None]:
        states = self._rank_group.gather(
            (bool(self._thread and self._thread.is_alive()), self._failure)
        )
        return any(busy for busy, _ in states), next((f for _, f in states if f), None)

    def _write(self, step: int, write: Writer) -> None:
        # One for each step: a last save may begin while the one before it is still being hashed.
        (draft := self._drafts / str(step)).mkdir(parents=True)
        try:
            write(draft)
        except Exception as error:
            is_full = shutil.disk_usage(draft).free < 2**24
            remove(draft)
            # torch reports a failed write as a wrong position in its archive.
            signs = ("inline_container", "os error", "Errno")
            if is_full or any(sign in str(error) for sign in signs):
                cause = "the disk is full" if is_full else str(error).partition("\n")[0]
                raise RefineError(
                    f"Cannot write the checkpoint {self._checkpoints.path(step)}: {cause}. Earlier "
                    "checkpoints are intact. Free some disk space, then run again."
                ) from None
            raise
        self._rank_group.gather(None)

    def _seal(self, step: int) -> Receipt:
        files, ranks, draft = {}, self._rank_group.ranks, self._drafts / str(step)
        for path in files_in(draft):
            name = path.relative_to(draft).as_posix()
            flush(path)
            files[name] = File.of(path)
            self._checkpoints.path(step, name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self._checkpoints.path(step, name))
        remove(draft)
        receipt = Receipt(
            step=step,
            ranks=ranks.count,
            deepspeed=self._deepspeed,
            files=files,
            rank=ranks.rank,
            attempt=self._attempt,
        )
        path = self._checkpoints.path(step, self._checkpoints.receipt_name(ranks.rank))
        write_json(path, receipt.model_dump())
        return receipt

    def _store(self, receipt: Receipt) -> None:
        self._checkpoints.upload(receipt)
        if self._rank_group.ranks.leads:
            others = (self._wait_for(receipt.step, rank) for rank in range(1, receipt.ranks))
            self._checkpoints.commit([receipt, *others], self._settings.keep)
            meter.record("checkpoint_step", receipt.step)
            meter.record("checkpoint_timestamp_seconds", time.time())

    def _wait_for(self, step: int, rank: int) -> Receipt:
        def ours() -> Receipt | None:
            found = self._checkpoints.stored_receipt(step, rank)
            return found if found and found.attempt == self._attempt else None

        return cast(Receipt, poll(ours))

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except RefineError as error:
                self._failure = error
            except Exception as error:
                self._failure = RefineError(
                    f"A checkpoint could not be stored: {error}. Earlier ones are intact. "
                    "Check the disk's space and permissions, then run again."
                )
            if self._failure:
                self._rank_group.request_stop()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
