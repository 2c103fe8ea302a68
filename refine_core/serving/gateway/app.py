"""The gateway's routes. Only one of them samples, and it always goes through the `Answerer`."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refine_core.serving.gateway.answering import Answerer
from refine_core.serving.gateway.protocol import Choice, Json, Reply, RequestError, parse
from refine_core.serving.keys import OPEN_ROUTES, error_body, key_refusal, refusal

logger = logging.getLogger(__name__)

MOST_BYTES = 2**20
KEEP_ALIVE_SECONDS = 5.0
_CHAT, _MODELS = "/v1/chat/completions", "/v1/models"
# Without the second, nginx would hold the keep-alives back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Gateway:
    def __init__(self, answerer: Answerer, name: str, key: str) -> None:
        self._answerer, self._name, self._keys = answerer, name, [key] if key else []
        about = {"object": "model", "created": int(time.time()), "owned_by": "refine"}
        self._model = {"id": name, **about}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, has_begun = scope["path"], False

        async def counting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            if message["type"] == "http.response.start" and path not in OPEN_ROUTES:
                handler = path if path in (_CHAT, _MODELS) else "none"
                status = f"{message['status'] // 100}xx"
                self._answerer.metrics.requests.labels(handler, status).inc()
            await send(message)

        app = key_refusal(scope, self._keys) or self._route(scope["method"], path)
        try:
            await app(scope, receive, counting)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as error:
            failure = _explained(error)
            if not has_begun:
                answer = refusal(failure.status, str(failure), failure.param, failure.code)
                await answer(scope, receive, counting)

    def _route(self, method: str, path: str) -> ASGIApp:
        if path == "/health":
            return Response() if self._answerer.is_alive else refusal(503, "The engine stopped.")
        if path == "/metrics":
            return Response(self._answerer.metrics.text(), media_type=CONTENT_TYPE_LATEST)
        if (method, path) == ("GET", _MODELS):
            return JSONResponse({"object": "list", "data": [self._model]})
        if (method, path) == ("GET", f"{_MODELS}/{self._name}"):
            return JSONResponse(self._model)
        if (method, path) == ("POST", _CHAT):
            return self._chat
        return refusal(404, f"The routes are POST {_CHAT} and GET {_MODELS}.")

    async def _chat(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = parse(await _body(Request(scope, receive)), self._name)
        with self._answerer.admitted(request.choices):
            question = await asyncio.to_thread(self._answerer.prepare, request.messages)
            reply = Reply(request, self._name, len(question.ids))
            answering = asyncio.create_task(self._answerer.answer(question, request.choices))
            try:
                if request.stream:
                    events = _events(reply, answering)
                    response: Response = StreamingResponse(
                        events, headers=_STREAM_HEADERS, media_type="text/event-stream"
                    )
                else:
                    response = JSONResponse(reply.whole(await _while_wanted(answering, receive)))
                await response(scope, receive, send)
            finally:
                answering.cancel()


async def _body(request: Request) -> bytes:
    too_large = RequestError(413, f"A request may have at most {MOST_BYTES:,} bytes. Shorten it.")
    if int(request.headers.get("Content-Length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


async def _while_wanted(answering: asyncio.Task[list[Choice]], receive: Receive) -> list[Choice]:
    """After its body, all that a client can still say is that it has left."""
    leaving = asyncio.ensure_future(receive())
    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    if not answering.done():
        raise ClientDisconnect
    return answering.result()


async def _events(reply: Reply, answering: asyncio.Task[list[Choice]]) -> AsyncIterator[str]:
    """No text is sent before the decision, which needs the whole answer."""
    yield "".join(map(_event, reply.first_chunks()))
    while not (await asyncio.wait([answering], timeout=KEEP_ALIVE_SECONDS))[0]:
        yield ": waiting\n\n"
    try:
        yield "".join(map(_event, reply.last_chunks(answering.result())))
    except Exception as error:
        failure = _explained(error)
        yield _event(error_body(failure.status, str(failure), failure.param, failure.code))
    yield "data: [DONE]\n\n"


def _event(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def _explained(error: BaseException) -> RequestError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return RequestError(503, "The server is stopping. Send the request again.")
    logger.error(f"A request failed: {type(error).__name__}: {error}")
    return RequestError(500, "The model failed on this request. The server's log says why.")
