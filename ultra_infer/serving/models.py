"""The routes under /v1 that are not generation: the list of models, embeddings, and predict."""

import base64
import time
from typing import Any

from starlette.responses import Response

from ultra_infer.serving.call import Call
from ultra_infer.serving.fields import json_object
from ultra_infer.serving.openai_requests import EmbeddingRequest
from ultra_infer.serving.replies import Refusal, reply
from ultra_infer.serving.service import Model
from ultra_infer.tasks.items import Body

_STARTED = int(time.time())


async def list_models(call: Call) -> Response:
    """The models that are ready."""
    return reply({"object": "list", "data": [_card(model) for model in list(call.service.models.values())]})


async def retrieve_model(call: Call) -> Response:
    """One model's task, backend and precision."""
    return reply(_card(call.model(call.request.path_params["name"])))


async def embeddings(call: Call) -> Response:
    """A vector for each text."""
    request = EmbeddingRequest.parse(json_object(await call.body(call.service.largest_body)))
    model = call.model(request.model, "embeddings")
    texts = [request.input] if isinstance(request.input, str) else request.input
    vectors, tokens = await model.queue.submit(texts, len(texts))
    if request.dimensions not in (None, len(vectors[0])):
        message = f"{model.name} gives {len(vectors[0])} dimensions, and cannot give {request.dimensions}"
        raise Refusal(400, message, "unsupported_parameter", "dimensions")
    packed = request.encoding_format == "base64"
    written = (base64.b64encode(one.astype("<f4").tobytes()).decode() if packed else one.tolist() for one in vectors)
    data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(written)]
    call.service.metrics.tokens.labels(model.name, "prompt").inc(tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"object": "list", "model": model.name, "data": data, "usage": usage})


async def predict(call: Call) -> Response:
    """A task's result for the item in the body: JSON, or a PNG where the result is a picture."""
    model = call.model(call.request.path_params["name"], "predict")
    if name := next(iter(call.request.query_params), None):
        raise Refusal(400, f"this route takes no query, got {name!r:.60}. A task's options are in its deployment.")
    content_type = call.request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/"):
        raise Refusal(415, "the body must be the file itself, not a form. With curl, use --data-binary @FILE.")

    data = await call.body(model.limits.max_body_bytes)
    body = Body(data, content_type.startswith("application/json"), model.limits.max_tensor_bytes)
    response: Response = await model.queue.submit(body)
    return response


def _card(model: Model) -> dict[str, Any]:
    how = {"task": model.task.task, "backend": model.task.backend_name, "precision": model.task.precision}
    return {"id": model.name, "object": "model", "created": _STARTED, "owned_by": "ultra-infer", **how}
