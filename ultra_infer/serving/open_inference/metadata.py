"""What the protocol says of the server and its models, as JSON. The gRPC messages have the same fields."""

from importlib.metadata import version
from typing import Any

from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.model_slot import ModelSlot
from ultra_infer.serving.open_inference.tensors import datatype_of
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.serving.service import ModelService

MODEL_VERSION = "1"
"""The protocol numbers a model's versions. Here every model has this one alone."""


def find_version(exchange: Exchange, name: str, requested_version: str) -> ModelSlot:
    """Return a deployment's place, after checking the version if one is named."""
    slot = exchange.find_slot(name)
    if requested_version not in ("", MODEL_VERSION):
        raise RequestError(404, f"{slot.name} has only the version {MODEL_VERSION}, got {requested_version!r:.60}")
    return slot


def describe_server(service: ModelService) -> dict[str, Any]:
    """Return the server's name, its version, and the protocol's extensions that it has."""
    extensions = ["binary_tensor_data", "classification", "model_configuration", "parameters", "statistics"]
    if service.access.allows_model_control:
        extensions.append("model_repository")
    return {"name": "ultra-infer", "version": version("ultra-infer"), "extensions": extensions}


def describe_model(model: ServedModel) -> dict[str, Any]:
    """Return a model's backend, and its inputs and outputs if it takes tensors."""

    def describe(info: TensorInfo) -> dict[str, Any]:
        return {"name": info.name, "datatype": datatype_of(info.dtype), "shape": _shape_of(info)}

    return {
        "name": model.name,
        "versions": [MODEL_VERSION],
        "platform": model.status.backend,
        "inputs": [describe(info) for info in model.facts.inputs],
        "outputs": [describe(info) for info in model.facts.outputs],
    }


def describe_config(model: ServedModel) -> dict[str, Any]:
    """Return a deployment as a model configuration of Triton's. There, a batched model's `dims` lack the first axis."""
    is_batched = model.facts.api == "tensors" and model.facts.batch_size > 1

    def describe(info: TensorInfo) -> dict[str, Any]:
        datatype = datatype_of(info.dtype).replace("BYTES", "STRING")
        shape = _shape_of(info)
        return {"name": info.name, "data_type": f"TYPE_{datatype}", "dims": shape[1:] if is_batched else shape}

    parameters = {"task": model.facts.task, "device": model.status.device, "precision": model.status.precision}
    config = {
        "name": model.name,
        "platform": model.status.backend,
        "backend": model.status.backend,
        "max_batch_size": model.facts.batch_size if is_batched else 0,
        "input": [describe(info) | {"format": "FORMAT_NONE"} for info in model.facts.inputs],
        "output": [describe(info) for info in model.facts.outputs],
        "parameters": {name: {"string_value": value} for name, value in parameters.items()},
    }
    if is_batched:
        config["dynamic_batching"] = {"max_queue_delay_microseconds": round(model.limits.max_wait_ms * 1000)}
    return config


def describe_statistics(exchange: Exchange, name: str, requested_version: str) -> dict[str, Any]:
    """Return the statistics of one model, or with an empty name those of all."""
    service = exchange.service
    slots = [find_version(exchange, name, requested_version)] if name else service.slots.values()
    entries = [
        {"name": slot.name, "version": MODEL_VERSION, **service.metrics.statistics[slot.name].as_json()}
        for slot in slots
    ]
    return {"model_stats": entries}


def _shape_of(info: TensorInfo) -> list[int]:
    """The protocol cannot state an unknown rank, so that becomes one dynamic axis."""
    return [-1] if info.shape is None else list(info.shape)
