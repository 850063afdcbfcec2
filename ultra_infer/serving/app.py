"""The routes, as an ASGI application and as an OpenAPI document."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from ultra_infer.serving import completions, inference_protocol, models
from ultra_infer.serving.call import Call, Endpoint, Handler
from ultra_infer.serving.fields import Fields
from ultra_infer.serving.openai_requests import ChatRequest, CompletionRequest, EmbeddingRequest
from ultra_infer.serving.replies import error_reply, reply
from ultra_infer.serving.service import Service


@dataclass(frozen=True)
class _Route:
    path: str
    handler: Handler
    body: type[Fields] | None = None
    """The JSON that is posted to it, where that is the same for every model."""
    takes_item: bool = False
    """Whether a task's item is posted to it, in the form that the task reads."""
    needs_key: bool = True

    @property
    def method(self) -> str:
        return "POST" if self.body or self.takes_item else "GET"


async def metrics(call: Call) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(call.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def openapi(call: Call) -> Response:
    """This document."""
    readers = [model.task.item_reader() for model in list(call.service.models.values())]
    item_schemas = list(dict.fromkeys(reader.request_schema for reader in readers if reader.request_schema))
    bodies = dict.fromkeys([*(route.body for route in _ROUTES if route.body), *item_schemas])
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    examples = {"name": list(call.service.descriptions), "version": ["1"]}
    paths = {}
    for route in _ROUTES:
        path = route.path.replace(":path", "")
        operation: dict[str, Any] = {
            "summary": route.handler.__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string", "examples": examples[name]}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "The answer."}, "default": {"description": "An error."}},
        }
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if route.takes_item:
            known = [references[schema, "validation"] for schema in item_schemas]
            content = {
                "application/json": {"schema": {"anyOf": [*known, {}]}},
                "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
            }
            operation["requestBody"] = {"required": True, "content": content}
        paths[path] = {route.method.lower(): operation}
    info = {"title": "ultra-infer", "version": version("ultra-infer")}
    return reply({"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas["$defs"]}})


# A name may hold a slash, so the longer paths come first.
_MODEL_PATHS = ("/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}")
_ROUTES = (
    _Route("/v1/embeddings", models.embeddings, EmbeddingRequest),
    _Route("/v1/chat/completions", completions.chat_completions, ChatRequest),
    _Route("/v1/completions", completions.completions, CompletionRequest),
    _Route("/v1/models/{name:path}/predict", models.predict, takes_item=True),
    _Route("/v1/models", models.list_models),
    _Route("/v1/models/{name:path}", models.retrieve_model),
    *(_Route(f"{path}/infer", inference_protocol.infer, inference_protocol.InferRequest) for path in _MODEL_PATHS),
    *(_Route(f"{path}/ready", inference_protocol.model_ready) for path in _MODEL_PATHS),
    *(_Route(path, inference_protocol.model_metadata) for path in _MODEL_PATHS),
    _Route("/v2/health/live", inference_protocol.live, needs_key=False),
    _Route("/v2/health/ready", inference_protocol.ready, needs_key=False),
    _Route("/v2", inference_protocol.server_metadata),
    _Route("/metrics", metrics),
    _Route("/openapi.json", openapi),
)


def create_app(service: Service, lifespan: Lifespan[Starlette] | None = None) -> Starlette:
    routes = [
        Route(route.path, Endpoint(service, route.handler, route.needs_key), methods=[route.method])
        for route in _ROUTES
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route}, lifespan=lifespan)
    app.router.redirect_slashes = False  # A redirect would be built from the client's own Host header.
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    return error_reply(request.scope["path"], error)
