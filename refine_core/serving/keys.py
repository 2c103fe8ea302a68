"""The rule of both engines' servers: every route but two needs the key."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Scope
from starlette.websockets import WebSocketClose

OPEN_ROUTES = ("/health", "/metrics")


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message}}, status)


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
