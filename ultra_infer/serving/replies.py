"""Writing the server's replies, as JSON or in binary."""

from collections.abc import Mapping, Sequence

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_CHUNK_BYTES = 2**18


def json_bytes(value: object) -> bytes:
    """Return a value as JSON. JSON has no NaN or infinity, so those are written as strings."""
    return to_json(value, inf_nan_mode="strings")


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response whose body is the value as JSON."""
    return Response(json_bytes(value), status, headers, "application/json")


class PartsResponse(Response):
    """A binary body that is sent straight from the memory of its parts, so that no large tensor is copied whole."""

    media_type = "application/octet-stream"

    def __init__(self, parts: Sequence[memoryview], headers: Mapping[str, str]) -> None:
        size = sum(map(len, parts))
        super().__init__(headers={**headers, "Content-Length": str(size)})
        self._parts = parts if size > _CHUNK_BYTES else [memoryview(b"".join(parts))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for part in self._parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                chunk = bytes(part[start : start + _CHUNK_BYTES])
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
