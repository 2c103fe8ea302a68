"""A stage reads its inputs anew, perhaps hours after the run recorded them, and checks them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from refine_core.errors import InputError

_HASHES: ContextVar[Mapping[str, str] | None] = ContextVar("recorded", default=None)
_RENAME: ContextVar[Callable[[str], str]] = ContextVar("renamed", default=str)


@contextmanager
def expecting(hashes: Mapping[str, str]) -> Iterator[None]:
    token = _HASHES.set(hashes)
    try:
        yield
    finally:
        _HASHES.reset(token)


@contextmanager
def renaming(rename: Callable[[str], str]) -> Iterator[None]:
    """For a method that runs as a part of a pipeline, which records its keys under other names."""
    token = _RENAME.set(rename)
    try:
        yield
    finally:
        _RENAME.reset(token)


def verify(key: str, digest: Callable[[], str]) -> None:
    """Call it on what was read. Outside a stage that depends on `key`, it does nothing."""
    key = _RENAME.get()(key)
    if (expected := (_HASHES.get() or {}).get(key)) is not None and digest() != expected:
        raise InputError(
            f"The content of {key} has changed since the run recorded it, so this stage has not "
            "used it. All earlier work is kept. Restore the file and run again, or run again with "
            "--redo and the first stage that is to use the new content."
        )
