"""Running a bare model on a request's tensors, and picking the outputs that it asks for."""

import math
from collections.abc import Sequence

import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.ir.arrays import storable
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.serving.exchange import Exchange
from ultra_infer.serving.open_inference.infer_request import RequestedOutput
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.tasks.batching import row_count

_MAX_CLASSIFICATIONS = 2**17
"""Each is a text that the event loop has to write."""


async def run_inference(
    exchange: Exchange, model: ServedModel, inputs: dict[str, Array], requested: Sequence[RequestedOutput]
) -> dict[str, Array]:
    """Return the requested outputs by name, in the order of the request. If it names none, return them all."""
    outputs: dict[str, Array] = await model.queue.submit(inputs, item_count=row_count(inputs) or 1)
    if exchange.service.access.allows_model_control:
        model.last_inputs = inputs
    if not requested:
        return outputs

    shapes = {info.name: info.shape for info in model.facts.outputs}
    selected = {}
    for output in requested:
        name = output.name
        if name not in outputs:
            raise InputError(f"the model has no output {name!r:.200}. {suggest(name[:200], outputs)}")
        selected[name] = outputs[name]
        if output.parameters.classification:
            declared_shape = shapes.get(name)
            is_first_axis_dynamic = not declared_shape or declared_shape[0] == -1
            has_batch_axis = outputs[name].ndim > 1 and is_first_axis_dynamic
            selected[name] = _top_classes(outputs[name], output.parameters.classification, has_batch_axis)
    return selected


def _top_classes(scores: Array, count: int, has_batch_axis: bool) -> Array:
    """Return the largest values as Triton's texts VALUE:INDEX: those of each row of a batch, or else of the whole."""
    kind = dtype_kind(scores.dtype)
    if kind not in ("float", "integer"):
        raise InputError(f"classification needs an output of numbers, and this one holds {scores.dtype}")
    shape = (len(scores), math.prod(scores.shape[1:])) if has_batch_axis else (1, scores.size)
    rows = storable(scores).reshape(shape)
    count = min(count, shape[1])
    if len(rows) * count > _MAX_CLASSIFICATIONS:
        raise InputError(f"classification gives at most {_MAX_CLASSIFICATIONS:,} values for a request")

    descending = -rows if kind == "float" else ~rows  # Negating an unsigned integer would wrap around.
    indexes = np.argsort(descending, axis=1, kind="stable")[:, :count]
    number_format = "f" if kind == "float" else "d"
    texts = [f"{row[index]:{number_format}}:{index}" for row, best in zip(rows, indexes, strict=True) for index in best]
    return np.array(texts, object).reshape(indexes.shape if has_batch_axis else -1)
