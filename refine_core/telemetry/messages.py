"""The `refine_core` logger: its handler on standard error, and its way out of a child process."""

import json
import logging
import os
import sys
from contextlib import suppress
from typing import IO

LOGGER = logging.getLogger("refine_core")
SILENT = logging.CRITICAL + 1

_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}


class _StderrHandler(logging.Handler):
    """Unlike `StreamHandler`, it follows `sys.stderr`, and lets a signal's error through."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.levelno, self.format(record))


def print_message(level: int, text: str) -> None:
    """Print whatever the loggers are set to. On a terminal, it replaces the progress bar."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}{_PREFIXES.get(level, '')}{text}\n", end="", file=sys.stderr, flush=True)


def set_up_logging() -> None:
    """A level or a handler that the calling program has already set stays."""
    LOGGER.setLevel(LOGGER.level or logging.INFO)
    if not LOGGER.handlers:
        LOGGER.addHandler(_StderrHandler())
        # Other libraries give the root logger a handler, which would repeat each line.
        LOGGER.propagate = False


class _PipeHandler(logging.Handler):
    def __init__(self, pipe: int) -> None:
        super().__init__()
        os.set_inheritable(pipe, False)
        self._lines = os.fdopen(pipe, "w", buffering=1)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(BrokenPipeError):  # The parent was killed, and this process is about to end.
            self._lines.write(json.dumps([record.name, record.levelno, self.format(record)]) + "\n")


def log_to_parent(pipe: int, level: int) -> None:
    LOGGER.handlers = [_PipeHandler(pipe)]
    LOGGER.setLevel(level)


def relay(lines: IO[bytes]) -> None:
    """Log here what a child process sends, until it ends."""
    with lines, suppress(json.JSONDecodeError):  # A killed child may leave half a line.
        for name, level, text in map(json.loads, lines):
            logging.getLogger(name).log(level, text)
