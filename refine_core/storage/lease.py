"""Who may write to a run on S3, where nothing can be locked or written conditionally.

Each runner writes a numbered claim of its own, and rewrites it as a heartbeat. The highest number
owns the run. Of two who claim one number, at least one sees the other and withdraws, because S3's
listings show every finished write. No two clocks are ever compared.
"""

import json
import logging
import random
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from refine_core.config.environment import LEASE, seconds
from refine_core.errors import InputError, RefineError
from refine_core.storage.files import write_text
from refine_core.storage.store import Store
from refine_core.telemetry import life
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

_CLAIMS = ".owners"
_BEATS_IN_A_LEASE = 6

State = Literal["running", "stopping", "ended"]


class _Heartbeat(BaseModel):
    host: str
    seconds: float
    count: int
    state: State


def check_owner(store: Store, claim: str) -> None:
    """Raise if the run has passed to a successor, which took this one for dead."""
    if _number(claim) < max(map(_number, store.list(_CLAIMS)), default=0):
        raise RefineError(f"Another run has taken over {store.uri()}, so this one stops.")


class Lease:
    """`note` is a local file that only the holder of this machine's lock on the run may touch."""

    def __init__(self, store: Store, note: Path) -> None:
        self._store, self._seconds = store, seconds(LEASE)
        self._state: State = "running"
        self._count = 0
        self._ended, self._writing = threading.Event(), threading.Lock()
        # A claim that was made under the lock that we now hold is dead.
        dead = note.read_text() if note.exists() else None
        while True:
            number = self._wait_out(dead) + 1
            self.claim = f"{_CLAIMS}/{number}-{secrets.token_hex(8)}"
            write_text(note, self.claim)
            self._beat()
            others = store.list(_CLAIMS).keys() - {self.claim}
            if all(_number(other) < number for other in others):
                break
            store.delete(self.claim)
            time.sleep(random.SystemRandom().random())
        threading.Thread(target=self._keep_beating, daemon=True).start()
        for other in others:
            store.delete(other)

    def announce_stop(self) -> None:
        """From the next beat on, a successor waits for this run instead of giving up."""
        self._state = "stopping"

    def release(self) -> None:
        """If this fails, a successor waits the lease out."""
        self._state = "ended"
        self._ended.set()
        self._beat()

    def _beat(self) -> None:
        with self._writing:
            self._count += 1
            beat = _Heartbeat(
                host=socket.gethostname(),
                seconds=self._seconds,
                count=self._count,
                state=self._state,
            )
            self._store.write(self.claim, json.dumps(beat.model_dump()).encode())

    def _keep_beating(self) -> None:
        while not self._ended.wait(self._seconds / _BEATS_IN_A_LEASE):
            with suppress(RefineError):  # The run's own writes report a store that stays away.
                self._beat()

    @life.own_limit()
    def _wait_out(self, dead: str | None) -> int:
        """Return the highest number once nobody holds it."""
        seen: dict[str, _Heartbeat] = {}
        changed = time.monotonic()
        while True:
            claims = self._store.list(_CLAIMS)
            top = max(map(_number, claims), default=0)
            beats = {c: self._read(c) for c in claims if _number(c) == top and c != dead}
            held = {claim: beat for claim, beat in beats.items() if beat and beat.state != "ended"}
            if not held:
                return top
            for claim, beat in held.items():
                if beat.state == "running" and seen.get(claim, beat) != beat:
                    raise InputError(
                        f"Another run, on {beat.host}, is writing to {self._store.uri()}. "
                        "Wait for it, or pick another output."
                    )
            lease = max(beat.seconds for beat in held.values())
            if not seen:
                logger.info(
                    f"Waiting up to {duration(lease)} to see if the run before this one is alive."
                )
            if held != seen:
                seen, changed = held, time.monotonic()
            elif time.monotonic() - changed > lease:
                return top
            time.sleep(min(1.0, lease / _BEATS_IN_A_LEASE))

    def _read(self, claim: str) -> _Heartbeat | None:
        try:
            return _Heartbeat.model_validate_json(self._store.read(claim) or b"")
        except ValidationError:
            return None


def _number(claim: str) -> int:
    number = claim.rpartition("/")[2].partition("-")[0]
    return int(number) if number.isdecimal() else 0
