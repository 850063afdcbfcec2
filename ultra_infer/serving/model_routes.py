"""The handlers under /v1 that do not generate text: the list of models, embeddings, and predict."""

import base64
import inspect
import time
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt
from starlette.responses import Response

from ultra_infer.ir.tensor import Array
from ultra_infer.media.documents import PageLimits
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.predictions import Prediction
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.service import ServedModel
from ultra_infer.serving.work import TextsToEmbed
from ultra_infer.tasks.call_options import parse_query
from ultra_infer.tasks.items import Body

_SERVER_START_TIME = int(time.time())


class EmbeddingRequest(RequestFields):
    """A request for the vectors of one or more texts."""

    ignored_fields = ("user",)

    model: str
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    """Which of the model's prompts goes before each text. OpenAI's API lacks this field."""

    def texts(self) -> list[str]:
        """Return the texts as a list, even if the request has only one."""
        return [self.input] if isinstance(self.input, str) else self.input


async def list_models(context: RequestContext) -> Response:
    """Reply with the models that are loaded."""
    models = [_describe_model(model) for model in context.service.loaded_models()]
    return json_reply({"object": "list", "data": models})


async def retrieve_model(context: RequestContext) -> Response:
    """Reply with one model's task, backend and precision."""
    model = context.find_model(context.request.path_params["name"])
    return json_reply(_describe_model(model))


async def embeddings(context: RequestContext) -> Response:
    """Reply with a vector for each text."""
    request = EmbeddingRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="embeddings")

    texts = request.texts()
    parameters = inspect.signature(model.task.batch_predict).parameters
    if request.prompt_name is not None and "prompt_name" not in parameters:
        raise RequestError(400, f"{model.name} has no prompts", "unsupported_parameter", "prompt_name")
    shortened = request.dimensions if "dimensions" in parameters else None
    work = TextsToEmbed(texts, request.prompt_name, shortened)
    vectors, token_count = await model.queue.submit(work, item_count=len(texts))
    dimensions = len(vectors[0])
    if request.dimensions is not None and request.dimensions != dimensions:
        message = f"{model.name} gives {dimensions} dimensions, and cannot give {request.dimensions}"
        raise RequestError(400, message, "unsupported_parameter", "dimensions")

    data = [
        {"object": "embedding", "index": index, "embedding": _encode_vector(vector, request.encoding_format)}
        for index, vector in enumerate(vectors)
    ]
    context.service.metrics.tokens.labels(model.name, "prompt").inc(token_count)
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return json_reply({"object": "list", "model": model.name, "data": data, "usage": usage})


async def predict(context: RequestContext) -> Response:
    """Reply with a task's result for the item in the body: as JSON, or as a PNG if the result is a picture.

    The query holds options for this request alone.
    """
    request = context.request
    model = context.find_model(request.path_params["name"], api="predict")

    task = model.task
    options = parse_query(task.Options, request.query_params.multi_items(), task.request_text_options)
    task.using_options(options)  # This refuses a wrong option before the body is read.
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/"):
        raise RequestError(415, "the body must be the file itself, not a form. With curl, use --data-binary @FILE.")

    data = await context.read_body(model.limits.max_body_bytes)
    body = Body(data, content_type.startswith("application/json"), model.limits.max_tensor_bytes)
    page_limits = PageLimits(model.limits.max_pages, model.limits.max_document_pixels)
    # The model's thread also reads the item and encodes the result, so that neither holds up the event loop.
    response: Response = await model.queue.submit(Prediction(body, options, page_limits))
    return response


def _describe_model(model: ServedModel) -> dict[str, Any]:
    """Return OpenAI's model object, with the task, the backend and the precision added."""
    return {
        "id": model.name,
        "object": "model",
        "created": _SERVER_START_TIME,
        "owned_by": "ultra-infer",
        "task": model.task.task,
        "backend": model.task.backend_name,
        "precision": model.task.precision,
    }


def _encode_vector(vector: Array, encoding_format: str) -> Any:
    """Return a vector as a list of numbers, or as the base64 of its little-endian float32 values."""
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
