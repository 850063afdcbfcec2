"""Telling whether the first axis of a model's outputs is the batch axis of its inputs.

That a first axis is dynamic, and as long as the batch, proves nothing: it may count the boxes that were found.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx

from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.shape_inference import infer_types
from ultra_infer.ir.tensor import TensorInfo

_BATCH = "ultra_infer_batch"


def outputs_follow_the_batch(
    graphs: Iterable[RuntimeOption], inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> bool:
    """Tell whether every output is known to have a row for each row of the inputs.

    `graphs` are the model, or its parts in order. The axes must have one fixed length, or one name in the ONNX file,
    or ONNX's shape inference must show that they are the same.
    """
    lengths = {info.shape[0] if info.shape else -1 for info in (*inputs, *outputs)}
    if len(lengths) == 1 and min(lengths) > 0:
        return True

    batched = {info.name for info in inputs}
    for option in graphs:
        if option.model_format != ".onnx":
            return False
        model = replace(option).graph().model  # The copy keeps the parsed weights out of the option.
        batched |= _named_like_the_batch(model.graph, batched)
        if not all(output.name in batched for output in model.graph.output):
            batched |= _inferred_to_be_the_batch(model, batched)
    return all(info.name in batched for info in outputs)


def _named_like_the_batch(graph: onnx.GraphProto, batched: set[str]) -> set[str]:
    """Return the outputs whose first axis has the name of a batched input's."""
    batch_names = {_first_axis_name(value) for value in graph.input if value.name in batched} - {"", "?"}
    return {value.name for value in graph.output if _first_axis_name(value) in batch_names}


def _inferred_to_be_the_batch(model: onnx.ModelProto, batched: set[str]) -> set[str]:
    """Return the outputs that shape inference carries the batch axis to. This changes the model's declared shapes."""
    for value in model.graph.input:
        if value.name in batched and value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = _BATCH
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return {value.name for value in infer_types(model).output if _first_axis_name(value) == _BATCH}


def _first_axis_name(value: onnx.ValueInfoProto) -> str:
    axes = value.type.tensor_type.shape.dim
    return axes[0].dim_param if axes else ""
