"""What every HTTP request passes before it is routed: it gets an id, and its origin is checked."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ultra_infer.serving.access import AccessPolicy
from ultra_infer.serving.errors import RequestError, error_reply
from ultra_infer.serving.request_ids import REQUEST_ID_HEADER, choose_request_id, logging_for


@dataclass(frozen=True)
class AdmissionMiddleware:
    """Wraps an ASGI application."""

    app: ASGIApp
    access: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        request_id = choose_request_id(headers.get(REQUEST_ID_HEADER, ""))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (REQUEST_ID_HEADER.encode(), request_id.encode())]
            await send(message)

        app = self.app
        try:
            self.access.check_origin(headers.get("origin"))
        except RequestError as error:
            app = error_reply(scope, error)
        with logging_for(request_id):
            await app(scope, receive, send_with_id)
