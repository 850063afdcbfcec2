"""One request, from its first byte to its last."""

import asyncio
import hmac
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ultra_infer.serving.replies import Refusal, error_reply
from ultra_infer.serving.service import Model, Service

_SILENCE_SECONDS = 30
_HUNG_UP = 499
_ROUTE_OF_API = {
    "tensors": "/v2/models/{}/infer",
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "predict": "/v1/models/{}/predict",
}


class Call:
    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.request = service, request
        self.cleanup = ExitStack()
        """Runs when the request ends, however it does."""
        self.model_name, self.hung_up, self.body_bytes = "", False, 0

    def model(self, name: str, api: str | None = None) -> Model:
        """Return a model by name. With `api`, its task must speak that, and its queue must have room."""
        model = self.service.find(name)
        self.model_name = model.name
        if api:
            if model.task.api != api:
                route = _ROUTE_OF_API[model.task.api].format(model.name)
                raise Refusal(400, f"the task of {model.name} is {model.task.task}. Post to {route}.", param="model")
            _check_size(self.body_bytes, model.limits.max_body_bytes)
            model.queue.check_room()
        return model

    async def body(self, limit: int) -> bytes:
        """From here on, a client that hangs up cancels the request."""
        headers, chunks = self.request.headers, list[bytes]()
        _check_size(byte_count(headers.get("content-length", "0"), "Content-Length"), limit)
        self.cleanup.callback(self._release)
        while True:
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    message = await self.request.receive()
            except TimeoutError:
                raise Refusal(408, f"the body stopped arriving for {_SILENCE_SECONDS} seconds") from None
            if message["type"] == "http.disconnect":
                raise Refusal(_HUNG_UP, "the client hung up")
            chunks.append(message.get("body", b""))
            self._hold(len(chunks[-1]), limit)
            if not message.get("more_body"):
                break
        body = b"".join(chunks)
        if (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            body = _inflate(body, encoding, limit)
            self._release()
            self._hold(len(body), limit)
        self.cleanup.callback(asyncio.create_task(self._watch(asyncio.current_task())).cancel)
        return body

    async def _watch(self, handling: asyncio.Task[Any] | None) -> None:
        if (await self.request.receive())["type"] == "http.disconnect" and handling:
            self.hung_up = True
            handling.cancel()

    def _hold(self, size: int, limit: int) -> None:
        _check_size(self.body_bytes + size, limit)
        if size > self.service.room_for_bodies:
            raise Refusal(503, "the server holds as many request bodies as it has room for. Try again.", "overloaded")
        self.service.room_for_bodies -= size
        self.body_bytes += size

    def _release(self) -> None:
        self.service.room_for_bodies += self.body_bytes
        self.body_bytes = 0


Handler = Callable[[Call], Awaitable[Response]]


@dataclass(frozen=True)
class Endpoint:
    """What every route does around its handler."""

    service: Service
    handler: Handler
    needs_key: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, start, status = Call(self.service, Request(scope, receive)), time.perf_counter(), _HUNG_UP
        try:
            with call.cleanup:
                response = await self._respond(call)
                await response(scope, receive, send)
                status = response.status_code
        except asyncio.CancelledError:
            if not call.hung_up:
                raise
        finally:
            labels = (call.model_name, self.handler.__name__)
            self.service.metrics.requests.labels(*labels, status).inc()
            if status == 200:
                self.service.metrics.request_seconds.labels(*labels).observe(time.perf_counter() - start)

    async def _respond(self, call: Call) -> Response:
        try:
            if self.needs_key:
                self._check_key(call.request.headers.get("authorization", ""))
            if self.service.stopping and call.request.method == "POST":
                raise Refusal(503, "the server is stopping", "stopping")
            return await self.handler(call)
        except Exception as error:
            response = error_reply(call.request.scope["path"].removeprefix(call.request.scope["root_path"]), error)
            error.__traceback__ = None  # Its frames hold the body, in a cycle with the future that holds the error.
            return response

    def _check_key(self, header: str) -> None:
        scheme, _, given = header.partition(" ")
        if (key := self.service.api_key) is None:
            return
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())):
            raise Refusal(401, "the API key is missing or wrong. Send 'Authorization: Bearer KEY'.", "invalid_api_key")


def byte_count(text: str, header: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 30):
        raise Refusal(400, f"{header} must be a count of bytes, got {text!r:.60}")
    return int(text)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"the body is larger than the limit of {limit:,} bytes (serve.max_body_bytes)", "too_large")


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"Content-Encoding must be gzip or deflate, got {encoding!r:.60}")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not valid {encoding}: {error}") from None
    _check_size(len(inflated), limit)
    if not inflater.eof or inflater.unused_data:
        raise Refusal(400, f"the body is not one whole {encoding} stream")
    return inflated
