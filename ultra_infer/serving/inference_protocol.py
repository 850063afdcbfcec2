"""The Open Inference Protocol (KServe v2, Triton), with its binary tensor extension."""

from importlib.metadata import version
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from ultra_infer.base.errors import InferenceError, InputError, suggest
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.serving import tensors
from ultra_infer.serving.call import Call, byte_count
from ultra_infer.serving.fields import Fields, Neutral, json_object
from ultra_infer.serving.replies import Refusal, as_json, reply
from ultra_infer.serving.service import Model
from ultra_infer.tasks.batching import row_count

_JSON_LENGTH = "Inference-Header-Content-Length"
_VERSION = "1"


class OutputParameters(Fields):
    neutral: ClassVar[Neutral] = {"classification": (0,)}
    binary_data: bool | None = None


class RequestedOutput(Fields):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferParameters(Fields):
    neutral: ClassVar[Neutral] = {"priority": (0,), "timeout": (0,), "sequence_id": (0, "")} | dict.fromkeys(
        ("sequence_start", "sequence_end"), (False,)
    )
    binary_data_output: bool = False


class InferRequest(Fields):
    id: str | None = None
    parameters: InferParameters = InferParameters()
    inputs: Annotated[list[tensors.InputTensor], Field(max_length=4096)]
    outputs: Annotated[list[RequestedOutput], Field(max_length=4096)] = Field(default_factory=list)


async def live(call: Call) -> Response:
    """Whether the server answers at all."""
    return reply({"live": True})


async def ready(call: Call) -> Response:
    """Whether every model is loaded and warm, and the server is not stopping."""
    return reply({"ready": call.service.is_ready}, 200 if call.service.is_ready else 503)


async def server_metadata(call: Call) -> Response:
    """The server's name, version and extensions."""
    return reply({"name": "ultra-infer", "version": version("ultra-infer"), "extensions": ["binary_tensor_data"]})


async def model_ready(call: Call) -> Response:
    """Whether one model is loaded and warm."""
    stopping = call.service.stopping
    return reply({"name": _model(call).name, "ready": not stopping}, 503 if stopping else 200)


async def model_metadata(call: Call) -> Response:
    """A model's backend, and the tensors of a bare model."""
    model = _model(call)
    task, bare = model.task, model.task.api == "tensors"
    sides = {side: [_described(info) for info in getattr(task, side)] if bare else [] for side in ("inputs", "outputs")}
    return reply({"name": model.name, "versions": [_VERSION], "platform": task.backend_name, **sides})


async def infer(call: Call) -> Response:
    """Runs a bare model on tensors."""
    model = _model(call, "tensors")
    body = await call.body(model.limits.max_body_bytes)
    length = byte_count(call.request.headers.get(_JSON_LENGTH, str(len(body))), _JSON_LENGTH)
    if length > len(body):
        raise InputError(f"{_JSON_LENGTH} is {length}, and the body has {len(body)} bytes")
    request = InferRequest.parse(json_object(body[:length]))
    inputs = tensors.decode(request.inputs, memoryview(body)[length:], model.limits.max_tensor_bytes)
    request = request.model_copy(update={"inputs": []})  # As Python lists they are many times the arrays' size.
    try:
        outputs = await model.queue.submit(inputs, row_count(inputs) or 1)
    except InferenceError as error:  # Only the engine knows that an index is out of range, or that sizes clash.
        raise Refusal(400, str(error)) from None
    return _answer(model.name, request, outputs)


def _answer(name: str, request: InferRequest, outputs: dict[str, Any]) -> Response:
    wanted = {output.name: output.parameters.binary_data for output in request.outputs} or dict.fromkeys(outputs)
    heads, parts = [], []
    for output, binary in wanted.items():
        if output not in outputs:
            raise InputError(f"the model has no output {output!r:.200}. {suggest(output[:200], outputs)}")
        binary = request.parameters.binary_data_output if binary is None else binary
        head, data = tensors.encode(output, outputs[output], binary)
        heads.append(head)
        parts += [data] * binary
    echoed = {} if request.id is None else {"id": request.id}
    answer = {"model_name": name, "model_version": _VERSION, **echoed, "outputs": heads}
    if not parts:
        return reply(answer)
    text = as_json(answer)
    return Response(b"".join([text, *parts]), 200, {_JSON_LENGTH: str(len(text))}, "application/octet-stream")


def _model(call: Call, api: str | None = None) -> Model:
    model = call.model(call.request.path_params["name"], api)
    if (asked := call.request.path_params.get("version", _VERSION)) != _VERSION:
        raise Refusal(404, f"{model.name} has only the version {_VERSION}, got {asked!r:.60}")
    return model


def _described(info: TensorInfo) -> dict[str, Any]:
    shape = (-1,) if info.shape is None else info.shape
    return {"name": info.name, "datatype": tensors.datatype_of(info.dtype), "shape": shape}
