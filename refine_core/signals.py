"""SIGTERM in the runner: at once where nothing is at stake, and else within a grace period."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from refine_core.errors import StoppedError
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

_SAVING = threading.Event()


@contextmanager
def handling(number: int, handler: Callable[[], None]) -> Iterator[None]:
    """Only the main thread can handle a signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


class _Stop(BaseException):
    """It can arrive in any code, where `except Exception` would take it for that code's fault."""


@contextmanager
def stop_on_sigterm() -> Iterator[None]:
    def stop() -> None:
        raise _Stop

    try:
        with handling(signal.SIGTERM, stop):
            yield
    except _Stop:
        raise StoppedError from None


@contextmanager
def saving_on_interrupt() -> Iterator[None]:
    """The first interrupt acts as SIGTERM does, and a second one stops at once.

    Either ends in `KeyboardInterrupt`. A program that handles interrupts itself keeps doing so.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    heard = threading.Event()

    def interrupt() -> None:
        if heard.is_set():
            raise KeyboardInterrupt
        heard.set()
        with suppress(RuntimeError):  # The signal may have come within a write.
            logger.info("Stopping, and saving what is done. Interrupt again to stop at once.")
        signal.raise_signal(signal.SIGTERM)

    _SAVING.set()
    try:
        with stop_on_sigterm(), handling(signal.SIGINT, interrupt):
            yield
    except StoppedError:
        if not heard.is_set():
            raise
    finally:
        _SAVING.clear()
    if heard.is_set():
        raise KeyboardInterrupt("Stopped. Run the same job again to resume.")


@contextmanager
def shielding_children() -> Iterator[None]:
    """A terminal and Jupyter interrupt the whole process group, which would end a rank unsaved.

    A process that is started within the block inherits its mask.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT] * _SAVING.is_set())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Grace:
    """Within `running`, SIGTERM only sets `requested`. `StoppedError` follows when time is up."""

    def __init__(self, seconds: float, on_request: Callable[[], None]) -> None:
        self._seconds, self._on_request = seconds, on_request
        self.requested = False

    def request(self) -> None:
        if not self.requested:
            self.requested = True
            _set_alarm(self._seconds)
            self._on_request()

    @contextmanager
    def running(self) -> Iterator[None]:
        with handling(signal.SIGALRM, self._expire), handling(signal.SIGTERM, self.request):
            try:
                yield
            finally:
                if self.requested:
                    _set_alarm(0)

    def _expire(self) -> None:
        raise StoppedError(
            f"Stopped by SIGTERM, and checkpoint.grace_seconds ({duration(self._seconds)}) was too "
            "short to save. Run the same command again to resume from what was stored before."
        )


def _set_alarm(seconds: float) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.setitimer(signal.ITIMER_REAL, seconds)
