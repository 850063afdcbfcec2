"""JSON replies, and errors in each protocol's own shape."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ultra_infer.base.errors import ConfigError, InputError, UltraInferError, UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.base.user_code import UserCodeError

logger = logging.getLogger(__name__)

_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 2000


class Refusal(Exception):
    """`code` and `param` are those of OpenAI's errors."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_json(value: object) -> bytes:
    """JSON has no NaN or infinity, so they are written as text."""
    return to_json(value, inf_nan_mode="strings")


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def as_refusal(error: Exception) -> Refusal:
    """A fault of the server's own is logged, and the client is told no more than the library would say."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, SettingError):
        return Refusal(400, str(error), param=str(error.key[0]) if error.key else None)
    if isinstance(error, InputError | ConfigError | UnsupportedError):
        return Refusal(400, str(error))
    logger.error("a request failed: %s: %s", type(error).__name__, error, exc_info=error)
    if isinstance(error, UserCodeError):
        return Refusal(500, f"{error.summary}. The server's log has the traceback.")
    return Refusal(500, str(error) if isinstance(error, UltraInferError) else "the server failed; its log says why")


def error_reply(path: str, error: Exception) -> Response:
    refusal = as_refusal(error)
    body = {"error": str(refusal)} if path.startswith("/v2") else refusal.for_openai()
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(refusal.status)
    return reply(body, refusal.status, headers)
