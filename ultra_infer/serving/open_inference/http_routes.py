"""The handlers under /v2.

With the extension for binary tensors, a body is a JSON object followed by the bytes of its tensors. A header gives the
JSON's length.
"""

import itertools
from typing import Any, TypeVar

from pydantic import Field
from starlette.responses import Response

from ultra_infer.base.errors import InputError
from ultra_infer.ir.tensor import Array
from ultra_infer.serving.bodies import parse_byte_count
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.fields import RequestFields
from ultra_infer.serving.open_inference import metadata, repository, tensors
from ultra_infer.serving.open_inference.infer_request import InferRequest, InputTensor
from ultra_infer.serving.open_inference.inference import run_inference
from ultra_infer.serving.replies import PartsResponse, json_bytes, json_reply
from ultra_infer.serving.served_model import ServedModel

Fields = TypeVar("Fields", bound=RequestFields)

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_SMALL_BODY_BYTES = 2**20


class IndexRequest(RequestFields):
    """Which models to list."""

    ready: bool = False


class ControlRequest(RequestFields):
    """A request to load or to unload a model."""

    parameters: dict[str, Any] = Field(default_factory=dict)


async def live(context: RequestContext) -> Response:
    """Reply to the liveness probe, which only shows that the server answers."""
    return json_reply({"live": True})


async def ready(context: RequestContext) -> Response:
    """Reply to the readiness probe: with a 503 while a model is loading or restarting, or the server is stopping."""
    is_ready = context.service.is_ready
    return json_reply({"ready": is_ready}, 200 if is_ready else 503)


async def server_metadata(context: RequestContext) -> Response:
    """Reply with the server's name, its version, and the protocol's extensions that it has."""
    return json_reply(metadata.describe_server(context.service))


async def model_ready(context: RequestContext) -> Response:
    """Reply whether one model is ready: with a 503 if it has no warm worker, or the server is stopping."""
    model = _model_in_path(context)
    is_ready = model.worker.is_ready and not context.service.stopping
    return json_reply({"name": model.name, "ready": is_ready}, 200 if is_ready else 503)


async def model_metadata(context: RequestContext) -> Response:
    """Reply with a model's backend, and with its inputs and outputs if it takes tensors."""
    return json_reply(metadata.describe_model(_model_in_path(context)))


async def model_config(context: RequestContext) -> Response:
    """Reply with a model's configuration, in Triton's form."""
    return json_reply(metadata.describe_config(_model_in_path(context)))


async def model_statistics(context: RequestContext) -> Response:
    """Reply with the counts and times of one model, or of all."""
    path = context.request.path_params
    if "name" not in path and "stats" in context.service.slots:  # The path is also that of a model with this name.
        return json_reply(metadata.describe_model(context.find_model("stats")))
    return json_reply(metadata.describe_statistics(context, path.get("name", ""), path.get("version", "")))


async def repository_index(context: RequestContext) -> Response:
    """Reply with the state of each deployment."""
    request = await _read_optional_body(context, IndexRequest)
    return json_reply(repository.list_repository(context, request.ready))


async def repository_load(context: RequestContext) -> Response:
    """Load a deployment, or load it again."""
    request = await _read_optional_body(context, ControlRequest)
    await repository.load_model(context, context.request.path_params["name"], request.parameters)
    return json_reply({})


async def repository_unload(context: RequestContext) -> Response:
    """Unload a deployment."""
    request = await _read_optional_body(context, ControlRequest)
    await repository.unload_model(context, context.request.path_params["name"], request.parameters)
    return json_reply({})


async def infer(context: RequestContext) -> Response:
    """Run a model on the request's tensors, and reply with its outputs."""
    model = _model_in_path(context, api="tensors")
    body = await context.read_body(model.limits.max_body_bytes)

    json_length = _json_length(context, len(body))
    request = InferRequest.from_body(body[:json_length])
    binaries = _split_binary(request.inputs, memoryview(body)[json_length:])
    inputs = tensors.decode_inputs(request.inputs, binaries, model.limits.max_tensor_bytes)
    # As Python lists the inputs take many times the memory of the arrays, so they do not wait in the queue too.
    request = request.model_copy(update={"inputs": []})

    outputs = await run_inference(context, model, inputs, request.outputs)
    return _infer_reply(model.name, request, outputs)


async def _read_optional_body(context: RequestContext, schema: type[Fields]) -> Fields:
    return schema.from_body(await context.read_body(_SMALL_BODY_BYTES) or b"{}")


def _model_in_path(context: RequestContext, api: str | None = None) -> ServedModel:
    """Return the model that the request's path names, after checking the version if the path has one."""
    path = context.request.path_params
    slot = metadata.find_version(context, path["name"], path.get("version", ""))
    return context.find_model(slot.name, api)


def _json_length(context: RequestContext, body_length: int) -> int:
    """Return how many bytes at the start of the body are JSON. Without the header, all of them are."""
    header = context.request.headers.get(JSON_LENGTH_HEADER)
    if header is None:
        return body_length
    json_length = parse_byte_count(header, JSON_LENGTH_HEADER)
    if json_length > body_length:
        raise InputError(f"{JSON_LENGTH_HEADER} is {json_length}, and the body has {body_length} bytes")
    return json_length


def _split_binary(inputs: list[InputTensor], binary: memoryview) -> list[memoryview]:
    """Return each input's share of the bytes that follow the JSON."""
    bounds = [0, *itertools.accumulate(tensor.parameters.binary_data_size or 0 for tensor in inputs)]
    if bounds[-1] != len(binary):
        raise InputError(f"the inputs' binary_data_size come to {bounds[-1]} bytes, and {len(binary)} follow the JSON")
    return [binary[start:end] for start, end in itertools.pairwise(bounds)]


def _infer_reply(model_name: str, request: InferRequest, outputs: dict[str, Array]) -> Response:
    """Return the outputs, each in the JSON or in binary after it."""
    stated_forms = {output.name: output.parameters.binary_data for output in request.outputs}
    entries = []
    binary_parts = []
    for name, array in outputs.items():
        entry = tensors.describe_output(name, array)
        is_binary = stated_forms.get(name)
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            binary_parts.append(tensors.values_as_binary(array))
            entry["parameters"] = {"binary_data_size": len(binary_parts[-1])}
        else:
            entry["data"] = tensors.values_as_json(array)
        entries.append(entry)

    answer: dict[str, Any] = {"model_name": model_name, "model_version": metadata.MODEL_VERSION}
    if request.id is not None:
        answer["id"] = request.id
    answer["outputs"] = entries
    if not binary_parts:
        return json_reply(answer)

    json_part = json_bytes(answer)
    return PartsResponse([memoryview(json_part), *binary_parts], {JSON_LENGTH_HEADER: str(len(json_part))})
