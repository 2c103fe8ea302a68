"""The rule of every server here: every route but two needs the key."""

import hmac
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Scope
from starlette.websockets import WebSocketClose

OPEN_ROUTES = ("/health", "/metrics")


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    """In OpenAI's shape."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> JSONResponse:
    return JSONResponse(error_body(status, message, param, code), status)


def key_refusal(scope: Scope, keys: Sequence[str]) -> ASGIApp | None:
    """The answer to a request that needs one of the keys and has none."""
    if not keys or scope["type"] == "lifespan":
        return None
    if scope["type"] == "http" and scope["path"] in OPEN_ROUTES:
        return None
    scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
    is_known = any(hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys)
    if scheme.lower() == "bearer" and is_known:
        return None
    if scope["type"] == "websocket":
        return WebSocketClose()
    return refusal(401, "Send the server's key as `Authorization: Bearer KEY`.")
