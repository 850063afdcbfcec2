"""What a route's handler is given: one HTTP request, with the means to find its model and to read its body."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.types import Message

from ultra_infer.serving.bodies import (
    BODY_TIMEOUT_SECONDS,
    SLOWEST_BYTES_PER_SECOND,
    check_body_size,
    decompress_body,
    parse_byte_count,
)
from ultra_infer.serving.errors import CLIENT_HUNG_UP, RequestError
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.service import ModelService


class RequestContext(Exchange):
    """An exchange over HTTP."""

    def __init__(self, service: ModelService, request: Request) -> None:
        super().__init__(service)
        self.request = request
        self.client_hung_up = False

    def only_model_of(self, api: str) -> str:
        """Return the name of the one model that speaks an API, for a request that names none."""
        names = [model.name for model in self.service.loaded_models() if model.facts.speaks(api)]
        if len(names) != 1:
            raise RequestError(400, "model: this field is required", param="model")
        return names[0]

    async def read_body(self, limit: int) -> bytes:
        """Return the decompressed body, of at most `limit` bytes. From then on, a hang-up cancels the handler."""
        headers = self.request.headers
        declared_size = parse_byte_count(headers.get("content-length", "0"), "Content-Length")
        check_body_size(declared_size, limit)

        self.cleanup.callback(self.release_memory)
        try:
            body = await self._receive_chunks(limit)
        except TimeoutError:
            message = (
                f"the body arrives too slowly. It may pause for {BODY_TIMEOUT_SECONDS} seconds, "
                f"and must average {SLOWEST_BYTES_PER_SECOND:,} bytes a second."
            )
            raise RequestError(408, message) from None

        encoding = headers.get("content-encoding", "identity").lower()
        if encoding != "identity":
            body = decompress_body(body, encoding, limit)
            self.release_memory()
            self.reserve_memory(len(body), limit)

        watcher = asyncio.create_task(self._cancel_on_hang_up(asyncio.current_task()))
        self.cleanup.callback(watcher.cancel)
        return body

    async def _receive_chunks(self, limit: int) -> bytes:
        """Return the body as it was sent. Each chunk is counted, since a body need not declare its length."""
        now = asyncio.get_running_loop().time
        deadline = now() + BODY_TIMEOUT_SECONDS
        chunks: list[bytes] = []
        while True:
            async with asyncio.timeout_at(deadline):
                message = await self.request.receive()
            if _is_hang_up(message):
                raise RequestError(CLIENT_HUNG_UP, "the client hung up")

            chunk = message.get("body", b"")
            self.reserve_memory(len(chunk), limit)
            chunks.append(chunk)
            if not message.get("more_body"):
                return b"".join(chunks)
            # Each byte earns more time, but none can be saved up for a longer pause.
            deadline = min(deadline + len(chunk) / SLOWEST_BYTES_PER_SECOND, now() + BODY_TIMEOUT_SECONDS)

    async def _cancel_on_hang_up(self, handler_task: asyncio.Task[Any] | None) -> None:
        message = await self.request.receive()
        if _is_hang_up(message) and handler_task:
            self.client_hung_up = True
            handler_task.cancel()


def _is_hang_up(message: Message) -> bool:
    return bool(message["type"] == "http.disconnect")
