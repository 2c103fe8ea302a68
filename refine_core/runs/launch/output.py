"""A child's output goes to the runner's standard error. Its end tells why the child aborted."""

import codecs
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import IO

_KEPT_BYTES = 2**16
_DRAIN_SECONDS = 1


def is_redirected() -> bool:
    """Whether `sys.stderr` leads elsewhere than descriptor 2, as it does to a notebook's cell."""
    return sys.stderr is not sys.__stderr__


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
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(pipe, "rb", 0) as source:
            while part := source.read(_KEPT_BYTES):
                self._last = (self._last + part)[-_KEPT_BYTES:]
                with suppress(OSError, ValueError):  # A child must not block on a closed log.
                    if is_redirected():
                        print(decoder.decode(part), end="", file=sys.stderr, flush=True)
                        continue
                    while part:
                        part = part[os.write(2, part) :]
