"""What every route does around its handler: check the API key, answer an error, clean up, and record the metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import CLIENT_HUNG_UP, error_reply
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.service import ModelService

Handler = Callable[[RequestContext], Awaitable[Response]]


@dataclass(frozen=True)
class RouteSpec:
    """One row of the server's table of routes."""

    path: str
    handler: Handler
    """The function's name is the `route` label of the metrics, so users' dashboards depend on it."""
    summary: str
    """How the OpenAPI document describes the route."""
    body_schema: type[RequestFields] | None = None
    """The schema of the body, if that does not depend on the model."""
    takes_item: bool = False
    """Whether the body is one input of a task, such as an image or a text."""
    needs_key: bool = True
    is_form: bool = False
    """Whether the fields of `body_schema` come as a multipart form, and not as JSON."""

    @property
    def method(self) -> str:
        """POST for a route that takes a body, and else GET."""
        return "POST" if self.body_schema or self.takes_item else "GET"


@dataclass(frozen=True)
class RouteEndpoint:
    """The ASGI application of one route."""

    service: ModelService
    route: RouteSpec

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(self.service, Request(scope, receive))
        start = time.perf_counter()
        status = CLIENT_HUNG_UP  # This is recorded if the response is not fully sent.
        try:
            with context.cleanup:
                response = await self._respond(context)
                await response(scope, receive, send)
                status = response.status_code
        except asyncio.CancelledError:
            if not context.client_hung_up:
                raise
        finally:
            seconds = time.perf_counter() - start
            self.service.metrics.record_request(context.model_name, self.route.handler.__name__, status, seconds)

    async def _respond(self, context: RequestContext) -> Response:
        """Return the handler's response, or the reply for whatever error it raised."""
        request = context.request
        try:
            if self.route.needs_key:
                self.service.access.check_api_key(request.headers.get("authorization", ""))
            if request.method == "POST":
                self.service.check_not_stopping()
            return await self.route.handler(context)
        except Exception as error:
            response = error_reply(request.scope, error)
            # Dropping the traceback frees the body now. Its frames hold the body in a reference cycle.
            error.__traceback__ = None
            return response
