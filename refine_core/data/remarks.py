"""What a reader assumed or left out. A run reads its data many times, and says these once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_KEPT: ContextVar[list[str] | None] = ContextVar("remarks", default=None)


def remark(message: str) -> None:
    if (kept := _KEPT.get()) is None:
        logger.warning(message)
    elif message not in kept:
        kept.append(message)


@contextmanager
def keeping_remarks(aloud: bool = False) -> Iterator[list[str]]:
    """With `aloud`, each is printed once, at the end."""
    token = _KEPT.set(kept := list[str]())
    try:
        yield kept
    finally:
        _KEPT.reset(token)
        for message in kept if aloud else ():
            logger.warning(message)


def kept_remarks() -> list[str]:
    return [*(_KEPT.get() or ())]
