"""A child's output goes to the runner's standard error. Its end tells why the child aborted."""

import os
import threading
from contextlib import suppress
from functools import partial
from typing import IO

_KEPT_BYTES = 2**16
_DRAIN_SECONDS = 1


class Output:
    def __init__(self, pipe: IO[bytes] | None) -> None:
        """Without a pipe, the child writes there itself, and nothing is kept."""
        self._last = b""
        copy = partial(self._copy, os.dup(pipe.fileno())) if pipe else None
        self._reader = threading.Thread(target=copy, daemon=True)
        self._reader.start()

    def drain(self) -> str:
        """Return the last of it, once the child has ended. What that forked may write on."""
        self._reader.join(_DRAIN_SECONDS)
        return self._last.decode(errors="replace")

    def _copy(self, pipe: int) -> None:
        with open(pipe, "rb", 0) as source:
            while part := source.read(_KEPT_BYTES):
                self._last = (self._last + part)[-_KEPT_BYTES:]
                with suppress(OSError):  # A child must not block on a log that is closed.
                    while part:
                        part = part[os.write(2, part) :]
