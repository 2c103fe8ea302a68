"""What vLLM's server has and transformers' lacks: a key, a name for the model, and metrics."""

import json

from prometheus_client import CollectorRegistry, Counter, make_asgi_app
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from refine_core.serving.keys import key_refusal, refusal

# Its other routes would let a client load any model, or unload this one.
_COMPLETIONS = ("/v1/chat/completions", "/v1/completions")
_MODELS = "/v1/models"


class Gate:
    def __init__(self, app: ASGIApp, name: str, location: str, key: str) -> None:
        self._app, self._name, self._location = app, name, location
        self._keys = [key] if key else []
        self._metrics = make_asgi_app(registry := CollectorRegistry())
        self._requests = Counter(
            "http_requests", "Requests, named as vLLM's.", ("handler", "status"), registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await WebSocketClose()(scope, receive, send)
        if scope["path"] == "/metrics":
            await self._metrics(scope, receive, send)
            return None
        handler = scope["path"] if scope["path"] in (*_COMPLETIONS, _MODELS) else "none"

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(handler, f"{message['status'] // 100}xx").inc()
            await send(message)

        app = key_refusal(scope, self._keys) or await self._route(Request(scope, receive), handler)
        return await app(scope, receive, counting)

    async def _route(self, request: Request, handler: str) -> ASGIApp:
        if handler == _MODELS:
            return JSONResponse({"object": "list", "data": [{"id": self._name, "object": "model"}]})
        if handler not in _COMPLETIONS:
            return refusal(404, f"The routes are {', '.join(_COMPLETIONS)} and {_MODELS}.")
        try:
            body = await request.json()
            asked = body.get("model", self._name)
        except (ValueError, AttributeError):
            return refusal(400, "The request must be a JSON object.")
        if asked != self._name:
            return refusal(404, f"This server has the model {self._name!r}, not {asked!r}.")
        return self._with_body(json.dumps(body | {"model": self._location}).encode())

    def _with_body(self, body: bytes) -> ASGIApp:
        unread = [{"type": "http.request", "body": body}]

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)

        return app
