"""What a route's handler is given: one request, with the means to find its model and to read its body."""

import asyncio
from contextlib import ExitStack
from typing import Any

from starlette.requests import Request
from starlette.types import Message

from ultra_infer.serving.bodies import check_body_size, decompress_body, parse_byte_count
from ultra_infer.serving.errors import CLIENT_HUNG_UP, RequestError
from ultra_infer.serving.service import ModelService, ServedModel

_BODY_TIMEOUT_SECONDS = 30
"""The longest pause between two chunks of a body."""
_ROUTE_BY_API = {
    "tensors": "/v2/models/{}/infer",
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "ranking": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
    "predict": "/v1/models/{}/predict",
}


class RequestContext:
    """The state of one request, from its first byte to the last byte of its reply."""

    def __init__(self, service: ModelService, request: Request) -> None:
        self.service = service
        self.request = request
        self.cleanup = ExitStack()
        """Its callbacks run when the request ends, however it does."""
        self.model_name = ""
        """The `model` label of the request's metrics. It stays empty unless the request names a model that exists."""
        self.client_hung_up = False
        self._body_bytes = 0

    def find_model(self, name: str, api: str | None = None) -> ServedModel:
        """Return a model by name.

        A handler that will run the model gives the `api` of its route. The task must then speak that API, its queue
        must have room, and a body that has been read already must be within its limit.
        """
        model = self.service.find_model(name)
        self.model_name = model.name
        if api is None:
            return model

        if not model.speaks(api):
            route = _ROUTE_BY_API[model.task.api].format(model.name)
            raise RequestError(400, f"the task of {model.name} is {model.task.task}. Post to {route}.", param="model")
        check_body_size(self._body_bytes, model.limits.max_body_bytes)
        model.queue.check_room()
        return model

    def only_model_of(self, api: str) -> str:
        """Return the name of the one model that speaks an API, for a request that names none."""
        names = [model.name for model in self.service.loaded_models() if model.speaks(api)]
        if len(names) != 1:
            raise RequestError(400, "model: this field is required", param="model")
        return names[0]

    async def read_body(self, limit: int) -> bytes:
        """Return the decompressed body, of at most `limit` bytes. From then on, a hang-up cancels the handler."""
        headers = self.request.headers
        declared_size = parse_byte_count(headers.get("content-length", "0"), "Content-Length")
        check_body_size(declared_size, limit)

        self.cleanup.callback(self._release_memory)
        body = await self._receive_chunks(limit)

        encoding = headers.get("content-encoding", "identity").lower()
        if encoding != "identity":
            body = decompress_body(body, encoding, limit)
            self._release_memory()
            self._reserve_memory(len(body), limit)

        watcher = asyncio.create_task(self._cancel_on_hang_up(asyncio.current_task()))
        self.cleanup.callback(watcher.cancel)
        return body

    async def _receive_chunks(self, limit: int) -> bytes:
        """Return the body as it was sent. Each chunk is counted, since a body need not declare its length."""
        chunks: list[bytes] = []
        while True:
            try:
                async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                    message = await self.request.receive()
            except TimeoutError:
                raise RequestError(408, f"the body stopped arriving for {_BODY_TIMEOUT_SECONDS} seconds") from None
            if _is_hang_up(message):
                raise RequestError(CLIENT_HUNG_UP, "the client hung up")

            chunk = message.get("body", b"")
            self._reserve_memory(len(chunk), limit)
            chunks.append(chunk)
            if not message.get("more_body"):
                return b"".join(chunks)

    async def _cancel_on_hang_up(self, handler_task: asyncio.Task[Any] | None) -> None:
        message = await self.request.receive()
        if _is_hang_up(message) and handler_task:
            self.client_hung_up = True
            handler_task.cancel()

    def _reserve_memory(self, size: int, limit: int) -> None:
        """Count `size` more bytes against this body's limit, and against the server's memory for all bodies."""
        check_body_size(self._body_bytes + size, limit)
        if size > self.service.free_body_bytes:
            message = "the server holds as many request bodies as it has room for. Try again."
            raise RequestError(503, message, "overloaded")
        self.service.free_body_bytes -= size
        self._body_bytes += size

    def _release_memory(self) -> None:
        self.service.free_body_bytes += self._body_bytes
        self._body_bytes = 0


def _is_hang_up(message: Message) -> bool:
    return bool(message["type"] == "http.disconnect")
