"""Turning an exception into an HTTP error, in the shape of the protocol that the client speaks."""

import logging
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from ultra_infer.base.errors import ConfigError, ContextLengthError, InputError, UltraInferError, UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.base.user_code import UserCodeError
from ultra_infer.serving.replies import json_reply

logger = logging.getLogger(__name__)

CLIENT_HUNG_UP = 499
"""The status under which the metrics count a request whose client has left. It is nginx's number for that."""

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_OPENAI_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_MAX_MESSAGE_LENGTH = 2000


class RequestError(Exception):
    """A request has failed, and its client is to get this HTTP status and message.

    `code` and `param` are the fields of those names in OpenAI's errors. `param` names the request's field at fault.
    """

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status = status
        self.code = code
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestError, (self.status, str(self), self.code, self.param)

    def openai_body(self) -> dict[str, Any]:
        """Return the error as OpenAI's API writes it."""
        error_type = _OPENAI_TYPE_BY_STATUS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}


def as_request_error(error: Exception) -> RequestError:
    """Return what the client is told about an exception. One that is not the client's fault is also logged."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, SettingError):
        param = str(error.key[0]) if error.key else None
        return RequestError(400, str(error), param=param)
    if isinstance(error, ContextLengthError):
        return RequestError(400, str(error), "context_length_exceeded")
    if isinstance(error, InputError | ConfigError | UnsupportedError):
        return RequestError(400, str(error))

    # The client is told no more than this library's own message, and never gets a traceback.
    logger.error("a request failed: %s: %s", type(error).__name__, error, exc_info=error)
    if isinstance(error, UserCodeError):
        return RequestError(500, f"{error.summary}. The server's log has the traceback.")
    if isinstance(error, MemoryError):
        return RequestError(500, "the server ran out of memory for this request", "out_of_memory")
    if isinstance(error, UltraInferError):
        return RequestError(500, str(error))
    return RequestError(500, "the server failed; its log says why")


def error_reply(scope: Scope, error: Exception) -> Response:
    """Return the response for an exception: in the Open Inference Protocol's shape under /v2, and else in OpenAI's."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    request_error = as_request_error(error)
    body = {"error": str(request_error)} if path.startswith("/v2") else request_error.openai_body()
    return json_reply(body, request_error.status, _HEADERS_BY_STATUS.get(request_error.status))
