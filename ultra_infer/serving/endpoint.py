"""What every route does around its handler: check the API key, answer an error, clean up, and record the metrics."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import CLIENT_HUNG_UP, RequestError, error_reply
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
            self._record_metrics(context.model_name, status, start)

    async def _respond(self, context: RequestContext) -> Response:
        """Return the handler's response, or the reply for whatever error it raised."""
        request = context.request
        try:
            if self.route.needs_key:
                self._check_api_key(request.headers.get("authorization", ""))
            if self.service.stopping and request.method == "POST":
                raise RequestError(503, "the server is stopping", "stopping")
            return await self.route.handler(context)
        except Exception as error:
            path = request.scope["path"].removeprefix(request.scope["root_path"])
            response = error_reply(path, error)
            # Dropping the traceback frees the body now. Its frames hold the body in a reference cycle.
            error.__traceback__ = None
            return response

    def _check_api_key(self, authorization: str) -> None:
        """Raise a 401 if the server has an API key, and this Authorization header does not carry it."""
        api_key = self.service.api_key
        if api_key is None:
            return
        scheme, _, token = authorization.partition(" ")
        # Starlette decodes headers as latin-1, so encoding them as that gives the raw bytes back.
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), api_key.encode()):
            message = "the API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            raise RequestError(401, message, "invalid_api_key")

    def _record_metrics(self, model_name: str, status: int, start: float) -> None:
        metrics = self.service.metrics
        route_name = self.route.handler.__name__
        metrics.requests.labels(model_name, route_name, status).inc()
        if status == 200:
            metrics.request_seconds.labels(model_name, route_name).observe(time.perf_counter() - start)
