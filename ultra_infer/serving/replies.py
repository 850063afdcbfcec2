"""Writing the server's replies as JSON."""

from collections.abc import Mapping

from pydantic_core import to_json
from starlette.responses import Response


def json_bytes(value: object) -> bytes:
    """Return a value as JSON. JSON has no NaN or infinity, so those are written as strings."""
    return to_json(value, inf_nan_mode="strings")


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response whose body is the value as JSON."""
    return Response(json_bytes(value), status, headers, "application/json")
