"""The routes under /v1 that are not generation: the list of models, embeddings, and predict."""

import base64
import io
import time
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from ultra_infer.serving.call import Call, json_object
from ultra_infer.serving.fields import Fields
from ultra_infer.serving.openai_requests import EmbeddingRequest
from ultra_infer.serving.replies import Refusal, reply
from ultra_infer.serving.service import Model

_STARTED = int(time.time())


class PictureRequest(Fields):
    prompt: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None


async def list_models(call: Call) -> Response:
    """The models that are ready."""
    return reply({"object": "list", "data": [_card(model) for model in list(call.service.models.values())]})


async def retrieve_model(call: Call) -> Response:
    """One model's task, backend and precision."""
    return reply(_card(call.model(call.request.path_params["name"])))


async def embeddings(call: Call) -> Response:
    """A vector for each text."""
    request = EmbeddingRequest.parse(json_object(await call.body(call.service.largest_body)))
    model = call.model(request.model, "embed")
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
    """A vision task's result for the image file in the body, or a diffusion model's PNG for a JSON body."""
    model = call.model(call.request.path_params["name"], "image", "diffuse")
    if name := next(iter(call.request.query_params), None):
        raise Refusal(400, f"this route takes no query, got {name!r:.60}. A task's options are in its deployment.")
    if call.request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise Refusal(415, "the body must be the file itself, not a form. With curl, use --data-binary @FILE.")
    body = await call.body(model.limits.max_body_bytes)
    if model.task.takes == "image":
        return reply(await model.queue.submit(body))
    request = PictureRequest.parse(json_object(body))
    return Response(await model.queue.submit(partial(_paint, model.task, request)), media_type="image/png")


def _paint(task: Any, request: PictureRequest) -> bytes:
    task.predict(request.prompt, seed=request.seed, steps=request.steps).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _card(model: Model) -> dict[str, Any]:
    how = {"task": model.task.task, "backend": model.task.backend_name, "precision": model.task.precision}
    return {"id": model.name, "object": "model", "created": _STARTED, "owned_by": "ultra-infer", **how}
