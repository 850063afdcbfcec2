"""The table of the server's routes, and the ASGI application that serves them."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from ultra_infer.serving import inference_protocol, model_routes, ranking
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.endpoint import Handler, RouteEndpoint, RouteSpec
from ultra_infer.serving.errors import error_reply
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.openai_api import audio, chat, completions, responses
from ultra_infer.serving.openai_api.chat_request import ChatRequest
from ultra_infer.serving.openai_api.completion_request import CompletionRequest
from ultra_infer.serving.openai_api.responses_request import ResponseRequest
from ultra_infer.serving.openapi import openapi_document
from ultra_infer.serving.replies import json_reply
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
    RouteSpec("/v1/embeddings", model_routes.embeddings, "A vector for each text.", model_routes.EmbeddingRequest),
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
    RouteSpec("/v1/models", model_routes.list_models, "The models that are ready."),
    RouteSpec("/v1/models/{name:path}", model_routes.retrieve_model, "One model's task, backend and precision."),
    *_with_and_without_version(
        "/infer", inference_protocol.infer, "Runs a bare model on tensors.", inference_protocol.InferRequest
    ),
    *_with_and_without_version("/ready", inference_protocol.model_ready, "Whether one model is loaded and warm."),
    *_with_and_without_version(
        "", inference_protocol.model_metadata, "A model's backend, and the tensors of a bare model."
    ),
    RouteSpec("/v2/health/live", inference_protocol.live, "Whether the server answers at all.", needs_key=False),
    RouteSpec(
        "/v2/health/ready",
        inference_protocol.ready,
        "Whether every model is loaded and warm, and the server is not stopping.",
        needs_key=False,
    ),
    RouteSpec("/v2", inference_protocol.server_metadata, "The server's name, version and extensions."),
    RouteSpec("/metrics", metrics, "Prometheus metrics."),
    RouteSpec("/openapi.json", openapi, "This document."),
)


def create_app(service: ModelService, lifespan: Lifespan[Starlette] | None = None) -> Starlette:
    """Return the ASGI application for a service, whose models need not be loaded yet."""
    routes = [Route(route.path, RouteEndpoint(service, route), methods=[route.method]) for route in _ROUTES]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _routing_error_reply}, lifespan=lifespan)
    app.router.redirect_slashes = False  # A redirect would be built from the client's own Host header.
    return app


async def _routing_error_reply(request: Request, error: Exception) -> Response:
    """Answer an unknown path or a wrong method in the protocol's shape, where Starlette would send plain text."""
    return error_reply(request.scope["path"], error)
