"""The handlers under /v2: the Open Inference Protocol of KServe and Triton, with its extension for binary tensors.

With that extension, a body is a JSON object followed by the bytes of its tensors. A header gives the JSON's length.
"""

from importlib.metadata import version
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from ultra_infer.base.errors import InferenceError, InputError, suggest
from ultra_infer.base.user_code import UserCodeError
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.serving.bodies import parse_byte_count
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import NeutralValues, RequestFields
from ultra_infer.serving.replies import json_bytes, json_reply
from ultra_infer.serving.service import ServedModel
from ultra_infer.serving.tensors import InputTensor, datatype_of, decode_inputs, encode_output
from ultra_infer.tasks.batching import row_count

MODEL_VERSION = "1"
"""The protocol numbers a model's versions. Here every model has this one alone."""

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_MAX_TENSORS = 4096


class OutputParameters(RequestFields):
    """How one output is sent. Without `binary_data`, the request's `binary_data_output` decides."""

    neutral_values: ClassVar[NeutralValues] = {"classification": (0,)}

    binary_data: bool | None = None


class RequestedOutput(RequestFields):
    """An output that the client asks for."""

    name: str
    parameters: OutputParameters = OutputParameters()


class InferParameters(RequestFields):
    """The parameters that apply to a whole request."""

    neutral_values: ClassVar[NeutralValues] = {
        "priority": (0,),
        "timeout": (0,),
        "sequence_id": (0, ""),
        "sequence_start": (False,),
        "sequence_end": (False,),
    }

    binary_data_output: bool = False


class InferRequest(RequestFields):
    """A request to run a model on tensors. If it names no outputs, it gets them all."""

    id: str | None = None
    parameters: InferParameters = InferParameters()
    inputs: Annotated[list[InputTensor], Field(max_length=_MAX_TENSORS)]
    outputs: Annotated[list[RequestedOutput], Field(max_length=_MAX_TENSORS)] = Field(default_factory=list)


async def live(context: RequestContext) -> Response:
    """Reply to the liveness probe, which only shows that the server answers."""
    return json_reply({"live": True})


async def ready(context: RequestContext) -> Response:
    """Reply to the readiness probe: with a 503 while a model is loading or the server is stopping."""
    is_ready = context.service.is_ready
    return json_reply({"ready": is_ready}, 200 if is_ready else 503)


async def server_metadata(context: RequestContext) -> Response:
    """Reply with the server's name, its version, and the protocol's extensions that it has."""
    return json_reply({"name": "ultra-infer", "version": version("ultra-infer"), "extensions": ["binary_tensor_data"]})


async def model_ready(context: RequestContext) -> Response:
    """Reply whether one model is ready: with a 503 while it is loading or the server is stopping."""
    model = _model_in_path(context)
    is_ready = not context.service.stopping
    return json_reply({"name": model.name, "ready": is_ready}, 200 if is_ready else 503)


async def model_metadata(context: RequestContext) -> Response:
    """Reply with a model's backend, and with its inputs and outputs if it takes tensors."""
    model = _model_in_path(context)
    task = model.task
    metadata = {
        "name": model.name,
        "versions": [MODEL_VERSION],
        "platform": task.backend_name,
        "inputs": [],
        "outputs": [],
    }
    if task.api == "tensors":
        metadata["inputs"] = [_describe_tensor(info) for info in task.inputs]
        metadata["outputs"] = [_describe_tensor(info) for info in task.outputs]
    return json_reply(metadata)


async def infer(context: RequestContext) -> Response:
    """Run a model on the request's tensors, and reply with its outputs."""
    model = _model_in_path(context, api="tensors")
    body = await context.read_body(model.limits.max_body_bytes)

    json_length = _json_length(context, len(body))
    request = InferRequest.from_body(body[:json_length])
    inputs = decode_inputs(request.inputs, memoryview(body)[json_length:], model.limits.max_tensor_bytes)
    # As Python lists the inputs take many times the memory of the arrays, so they do not wait in the queue too.
    request = request.model_copy(update={"inputs": []})

    try:
        outputs = await model.queue.submit(inputs, item_count=row_count(inputs) or 1)
    except UserCodeError:
        raise
    except InferenceError as error:
        # This is taken for the client's mistake. Only the engine can tell that an index is out of range, say.
        raise RequestError(400, str(error)) from None
    return _infer_reply(model.name, request, outputs)


def _model_in_path(context: RequestContext, api: str | None = None) -> ServedModel:
    """Return the model that the request's path names, after checking the version if the path has one."""
    path_params = context.request.path_params
    model = context.find_model(path_params["name"], api)
    requested_version = path_params.get("version", MODEL_VERSION)
    if requested_version != MODEL_VERSION:
        raise RequestError(404, f"{model.name} has only the version {MODEL_VERSION}, got {requested_version!r:.60}")
    return model


def _json_length(context: RequestContext, body_length: int) -> int:
    """Return how many bytes at the start of the body are JSON. Without the header, all of them are."""
    header = context.request.headers.get(_JSON_LENGTH_HEADER)
    if header is None:
        return body_length
    json_length = parse_byte_count(header, _JSON_LENGTH_HEADER)
    if json_length > body_length:
        raise InputError(f"{_JSON_LENGTH_HEADER} is {json_length}, and the body has {body_length} bytes")
    return json_length


def _infer_reply(model_name: str, request: InferRequest, outputs: dict[str, Any]) -> Response:
    """Return the outputs that the request asks for, each in the JSON or in binary after it."""
    entries = []
    binary_parts = []
    for name, is_binary in _requested_outputs(request, outputs).items():
        if name not in outputs:
            raise InputError(f"the model has no output {name!r:.200}. {suggest(name[:200], outputs)}")
        entry, data = encode_output(name, outputs[name], is_binary)
        entries.append(entry)
        if is_binary:
            binary_parts.append(data)

    answer: dict[str, Any] = {"model_name": model_name, "model_version": MODEL_VERSION}
    if request.id is not None:
        answer["id"] = request.id
    answer["outputs"] = entries
    if not binary_parts:
        return json_reply(answer)

    json_part = json_bytes(answer)
    headers = {_JSON_LENGTH_HEADER: str(len(json_part))}
    return Response(b"".join([json_part, *binary_parts]), headers=headers, media_type="application/octet-stream")


def _requested_outputs(request: InferRequest, outputs: dict[str, Any]) -> dict[str, bool]:
    """Return the name of each output to send, and whether it is sent in binary."""
    binary_by_default = request.parameters.binary_data_output
    if not request.outputs:
        return dict.fromkeys(outputs, binary_by_default)

    requested = {}
    for output in request.outputs:
        is_binary = output.parameters.binary_data
        requested[output.name] = binary_by_default if is_binary is None else is_binary
    return requested


def _describe_tensor(info: TensorInfo) -> dict[str, Any]:
    """Return a tensor's metadata. The protocol cannot state an unknown rank, so that becomes one dynamic axis."""
    shape = (-1,) if info.shape is None else info.shape
    return {"name": info.name, "datatype": datatype_of(info.dtype), "shape": shape}
