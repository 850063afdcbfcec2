"""The handler of /v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from starlette.responses import Response

from ultra_infer.ir.tensor import Array
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.worker.embeddings import Embeddings, EmbeddingSettings, TextsToEmbed

_MAX_INPUTS = 2048

_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[NonNegativeInt], Field(fail_fast=True)]


class EmbeddingRequest(RequestFields):
    """A request for the vectors of one or more texts. OpenAI's API lacks `prompt_name` and `truncate`."""

    ignored_fields = ("user",)

    model: str
    input: str | _Texts | _TokenIds | Annotated[list[_TokenIds], Field(fail_fast=True)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    """Which of the model's prompts goes before each text."""
    truncate: bool | None = None
    """Whether an input that is too long is cut, or is refused."""

    def inputs(self) -> list[Any]:
        """Return the texts, or their lists of token ids, as a list even if the request has only one."""
        if isinstance(self.input, str) or (self.input and isinstance(self.input[0], int)):
            return [self.input]
        if not 0 < len(self.input) <= _MAX_INPUTS:
            message = f"input: the list must have 1 to {_MAX_INPUTS:,} texts, and has {len(self.input):,}"
            raise RequestError(400, message, param="input")
        return self.input


async def embeddings(context: RequestContext) -> Response:
    """Reply with a vector for each text."""
    request = EmbeddingRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="embeddings")

    inputs = request.inputs()
    settings = EmbeddingSettings(request.prompt_name, request.dimensions, request.truncate)
    answer: Embeddings = await model.queue.submit(TextsToEmbed(inputs, settings), item_count=len(inputs))
    dimensions = len(answer.vectors[0])
    if request.dimensions is not None and request.dimensions != dimensions:
        message = f"{model.name} gives {dimensions} dimensions, and cannot give {request.dimensions}"
        raise RequestError(400, message, "unsupported_parameter", "dimensions")

    data = [
        {"object": "embedding", "index": index, "embedding": _encode_vector(vector, request.encoding_format)}
        for index, vector in enumerate(answer.vectors)
    ]
    context.service.metrics.tokens.labels(model.name, "prompt").inc(answer.token_count)
    usage = {"prompt_tokens": answer.token_count, "total_tokens": answer.token_count}
    return json_reply(
        {"object": "list", "model": model.name, "data": data, "usage": usage, "truncated": answer.truncated}
    )


def _encode_vector(vector: Array, encoding_format: str) -> Any:
    """Return a vector as a list of numbers, or as the base64 of its little-endian float32 values."""
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
