"""The methods of the gRPC service. Each takes a request's message, and returns the fields of its response."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from ultra_infer.base.errors import InputError
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.fields import parse_request
from ultra_infer.serving.open_inference import metadata, repository, tensors
from ultra_infer.serving.open_inference.infer_request import InferRequest
from ultra_infer.serving.open_inference.inference import run_inference
from ultra_infer.serving.served_model import ServedModel

Method: TypeAlias = Callable[[Exchange, Any], Awaitable[dict[str, Any]]]


async def _server_live(exchange: Exchange, request: Any) -> dict[str, Any]:
    return {"live": True}


async def _server_ready(exchange: Exchange, request: Any) -> dict[str, Any]:
    return {"ready": exchange.service.is_ready}


async def _server_metadata(exchange: Exchange, request: Any) -> dict[str, Any]:
    return metadata.describe_server(exchange.service)


async def _model_ready(exchange: Exchange, request: Any) -> dict[str, Any]:
    """As in Triton, a model that does not exist is not ready, and is no error."""
    try:
        slot = metadata.find_version(exchange, request.name, request.version)
    except RequestError:
        return {"ready": False}
    return {"ready": slot.is_ready and not exchange.service.stopping}


async def _model_metadata(exchange: Exchange, request: Any) -> dict[str, Any]:
    return metadata.describe_model(_find_model(exchange, request.name, request.version))


async def _model_config(exchange: Exchange, request: Any) -> dict[str, Any]:
    return {"config": metadata.describe_config(_find_model(exchange, request.name, request.version))}


async def _model_statistics(exchange: Exchange, request: Any) -> dict[str, Any]:
    return metadata.describe_statistics(exchange, request.name, request.version)


async def _repository_index(exchange: Exchange, request: Any) -> dict[str, Any]:
    return {"models": repository.list_repository(exchange, request.ready)}


async def _repository_load(exchange: Exchange, request: Any) -> dict[str, Any]:
    await repository.load_model(exchange, request.model_name, request.parameters)
    return {}


async def _repository_unload(exchange: Exchange, request: Any) -> dict[str, Any]:
    await repository.unload_model(exchange, request.model_name, request.parameters)
    return {}


async def _model_infer(exchange: Exchange, message: Any) -> dict[str, Any]:
    exchange.service.check_not_stopping()
    model = _find_model(exchange, message.model_name, message.model_version, api="tensors")

    raw_contents = [memoryview(content) for content in message.raw_input_contents]
    if raw_contents and len(raw_contents) != len(message.inputs):
        raise InputError(f"there are {len(message.inputs)} inputs, and {len(raw_contents)} raw_input_contents")
    request = parse_request(InferRequest, _as_json_request(message, raw_contents))
    binaries = raw_contents or [memoryview(b"")] * len(request.inputs)
    inputs = tensors.decode_inputs(request.inputs, binaries, model.limits.max_tensor_bytes)

    outputs = await run_inference(exchange, model, inputs, request.outputs)
    return {
        "model_name": model.name,
        "model_version": metadata.MODEL_VERSION,
        "id": message.id,
        "outputs": [tensors.describe_output(name, array) for name, array in outputs.items()],
        "raw_output_contents": [bytes(tensors.values_as_binary(array)) for array in outputs.values()],
    }


METHODS: dict[str, Method] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "ModelInfer": _model_infer,
    "RepositoryIndex": _repository_index,
    "RepositoryModelLoad": _repository_load,
    "RepositoryModelUnload": _repository_unload,
}
"""A method's messages are named after it, with Request and Response at the end."""


def _find_model(exchange: Exchange, name: str, version: str, api: str | None = None) -> ServedModel:
    return exchange.find_model(metadata.find_version(exchange, name, version).name, api)


def _as_json_request(message: Any, raw_contents: list[memoryview]) -> dict[str, Any]:
    """Return a ModelInferRequest as HTTP would have it, so that the same rules check both."""
    inputs = []
    for index, tensor in enumerate(message.inputs):
        parameters = _parameter_values(tensor.parameters)
        entry = {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "parameters": parameters,
        }
        if raw_contents:
            parameters["binary_data_size"] = len(raw_contents[index])
        if not raw_contents or tensor.contents.ListFields():
            entry["data"] = _typed_contents(tensor)
        inputs.append(entry)

    outputs = [{"name": tensor.name, "parameters": _parameter_values(tensor.parameters)} for tensor in message.outputs]
    return {"parameters": _parameter_values(message.parameters), "inputs": inputs, "outputs": outputs}


def _parameter_values(parameters: Any) -> dict[str, Any]:
    """Return each parameter's value. One that is 0, false or empty is left out, which means the same."""
    return {name: value for name, parameter in parameters.items() for _, value in parameter.ListFields()}


def _typed_contents(tensor: Any) -> list[Any]:
    values = [value for _, field_values in tensor.contents.ListFields() for value in field_values]
    try:
        return [value.decode() for value in values] if tensor.contents.bytes_contents else values
    except (UnicodeDecodeError, AttributeError):
        raise InputError(f"the input {tensor.name!r:.200} must hold only UTF-8 texts") from None
