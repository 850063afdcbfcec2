"""The table of the server's routes, and the ASGI application that serves them."""

import difflib

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from ultra_infer.serving import embedding_route, model_routes, page, ranking
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.endpoint import Handler, RouteEndpoint, RouteSpec
from ultra_infer.serving.errors import RequestError, error_reply
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.middleware import AdmissionMiddleware
from ultra_infer.serving.open_inference import http_routes
from ultra_infer.serving.open_inference.infer_request import InferRequest
from ultra_infer.serving.openai_api import audio, chat, completions, responses
from ultra_infer.serving.openai_api.chat_request import ChatRequest
from ultra_infer.serving.openai_api.completion_request import CompletionRequest
from ultra_infer.serving.openai_api.responses_request import ResponseRequest
from ultra_infer.serving.openapi import openapi_document
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.request_ids import REQUEST_ID_HEADER
from ultra_infer.serving.service import ModelService


async def metrics(context: RequestContext) -> Response:
    """Reply with the metrics, in Prometheus's text format."""
    return Response(generate_latest(context.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def openapi(context: RequestContext) -> Response:
    """Reply with the OpenAPI document of all routes."""
    return json_reply(openapi_document(_ROUTES, context.service))


def _with_and_without_version(
    suffix: str, handler: Handler, summary: str, body_schema: type[RequestFields] | None = None
) -> list[RouteSpec]:
    """Return the two routes that the Open Inference Protocol has for each thing that is asked of a model."""
    return [
        RouteSpec("/v2/models/{name:path}/versions/{version}" + suffix, handler, summary, body_schema),
        RouteSpec("/v2/models/{name:path}" + suffix, handler, summary, body_schema),
    ]


# The first route that matches wins. A model's name may hold a slash, so the longer paths come first.
_ROUTES = (
    RouteSpec(
        "/v1/embeddings", embedding_route.embeddings, "A vector for each text.", embedding_route.EmbeddingRequest
    ),
    *(
        RouteSpec(path, ranking.ranking, "Sorts documents by how well they answer a query.", ranking.RankingRequest)
        for path in ("/v1/rerank", "/v2/rerank")
    ),
    RouteSpec(
        "/v1/audio/transcriptions", audio.transcriptions, "A recording's words.", audio.TranscriptionForm, is_form=True
    ),
    RouteSpec(
        "/v1/audio/translations",
        audio.translations,
        "A recording's words in English.",
        audio.TranscriptionForm,
        is_form=True,
    ),
    RouteSpec("/v1/chat/completions", chat.chat_completions, "Answers a conversation.", ChatRequest),
    RouteSpec(
        "/v1/responses",
        responses.responses,
        "Answers a conversation with a list of items, and stores nothing.",
        ResponseRequest,
    ),
    RouteSpec(
        "/v1/completions",
        completions.completions,
        "Goes on from a text, without the chat template.",
        CompletionRequest,
    ),
    RouteSpec(
        "/v1/models/{name:path}/predict",
        model_routes.predict,
        "A task's result for the item in the body: JSON, or a PNG where the result is a picture.",
        takes_item=True,
    ),
    RouteSpec(
        "/v1/models/{name:path}/preview",
        model_routes.preview,
        "For the page: the same result as data, as text and drawn.",
        takes_item=True,
    ),
    RouteSpec("/v1/models/{name:path}/interface", model_routes.model_interface, "For the page: what a model takes."),
    RouteSpec("/v1/models", model_routes.list_models, "The models that are loaded."),
    RouteSpec("/v1/models/{name:path}", model_routes.retrieve_model, "One model's task, and what it runs on."),
    *_with_and_without_version("/infer", http_routes.infer, "Runs a bare model on tensors.", InferRequest),
    *_with_and_without_version("/ready", http_routes.model_ready, "Whether one model is loaded and warm."),
    *_with_and_without_version("/config", http_routes.model_config, "A model's configuration, in Triton's form."),
    *_with_and_without_version("/stats", http_routes.model_statistics, "One model's counts and times."),
    RouteSpec("/v2/models/stats", http_routes.model_statistics, "Every model's counts and times."),
    RouteSpec(
        "/v2/repository/index", http_routes.repository_index, "Each deployment's state.", http_routes.IndexRequest
    ),
    RouteSpec(
        "/v2/repository/models/{name:path}/load",
        http_routes.repository_load,
        "Loads a deployment as its files are now, with no downtime.",
        http_routes.ControlRequest,
    ),
    RouteSpec(
        "/v2/repository/models/{name:path}/unload",
        http_routes.repository_unload,
        "Stops serving a deployment.",
        http_routes.ControlRequest,
    ),
    *_with_and_without_version("", http_routes.model_metadata, "A model's backend, and the tensors of a bare model."),
    RouteSpec("/v2/health/live", http_routes.live, "Whether the server answers at all.", needs_key=False),
    RouteSpec(
        "/v2/health/ready",
        http_routes.ready,
        "Whether every model is loaded and warm, and the server is not stopping.",
        needs_key=False,
    ),
    RouteSpec("/v2", http_routes.server_metadata, "The server's name, version and extensions."),
    RouteSpec("/metrics", metrics, "Prometheus metrics."),
    RouteSpec("/openapi.json", openapi, "This document."),
)
_PAGE_ROUTES = (
    RouteSpec("/", page.page, "The page on which to try each model.", needs_key=False),
    RouteSpec("/static/{file}", page.page, "A file of that page.", needs_key=False),
)


def create_app(service: ModelService, lifespan: Lifespan[Starlette] | None = None) -> Starlette:
    """Return the ASGI application for a service, whose models need not be loaded yet."""
    routes = [
        Route(route.path, RouteEndpoint(service, route), methods=[route.method]) for route in (*_ROUTES, *_PAGE_ROUTES)
    ]
    middleware = [Middleware(AdmissionMiddleware, service.access)]
    if service.access.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=service.access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER, http_routes.JSON_LENGTH_HEADER, "Retry-After"],
        )
        middleware.append(cors)

    handlers = {HTTPException: _routing_error_reply}
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers, lifespan=lifespan)
    app.router.redirect_slashes = False  # A redirect would be built from the client's own Host header.
    return app


async def _routing_error_reply(request: Request, error: Exception) -> Response:
    """Answer an unknown path or a wrong method in the protocol's shape, where Starlette would send plain text."""
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:200]
    if error.status_code == 404:
        paths = [route.path.replace("{name:path}", "NAME") for route in _ROUTES]
        close_matches = difflib.get_close_matches(path, paths, n=1, cutoff=0.8)
        hint = f"Did you mean {close_matches[0]}?" if close_matches else "/openapi.json lists the routes."
        message = f"there is no route {path!r}. {hint}"
    else:
        allowed = "POST" if "POST" in (error.headers or {}).get("Allow", "") else "GET"
        message = f"{path!r} takes {allowed}, and not {request.method}"

    response = error_reply(request.scope, RequestError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
