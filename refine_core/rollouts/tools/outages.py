"""Telling a service that failed from a call that was wrong, by what a tool raised."""

import errno
import socket
from collections.abc import Iterator
from typing import Any

from refine_core.errors import TransientError

_BUSY_STATUS = (429, 502, 503, 504)
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
# Of requests, urllib3, httpx, aiohttp and openai, none of which need be installed.
_NO_CONNECTION = {
    *("ConnectError", "ConnectTimeout", "ConnectTimeoutError"),
    *("ClientConnectorError", "APIConnectionError"),
}


def is_outage(error: BaseException) -> bool:
    return any(
        isinstance(each, TransientError | ConnectionError | socket.gaierror)
        or getattr(each, "errno", None) in _UNREACHABLE
        or any(kind.__name__ in _NO_CONNECTION for kind in type(each).__mro__)
        or _status_of(each) in _BUSY_STATUS
        for each in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Client libraries wrap the cause, and some hide it with `from None`."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__


def _status_of(error: BaseException) -> Any:
    response = getattr(error, "response", error)
    return getattr(response, "status_code", None) or getattr(error, "status", None)
