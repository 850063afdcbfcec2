"""Saves the failing part of a model as a reproducer: a model of its own, with its inputs and the expected output."""

from pathlib import Path

import onnx

from ultra_infer.base.files import replacing
from ultra_infer.debug.isolation import FailingPart
from ultra_infer.debug.records import Trace
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.weights import is_external

REPRODUCER = "reproducer.onnx"
_LARGEST_SINGLE_FILE_BYTES = 2**28
"""A model up to this size gets its weights inside it, so that it is one file to pass on."""


def save_reproducer(part: FailingPart, expected: Trace, folder: Path) -> Path:
    """Write reproducer.onnx, inputs.npz and expected.npz into `folder`, and return the model's path."""
    graph = part.graph.with_model(part.graph.copy_model())
    expected_values = expected.array(part.wrong_tensor.name)
    output = graph.model.graph.output[0]
    _declare_rank(output, expected_values.ndim)
    write_arrays(folder / "inputs.npz", part.inputs)
    write_arrays(folder / "expected.npz", {output.name: expected_values})

    model_file = folder / REPRODUCER
    if graph.size > _LARGEST_SINGLE_FILE_BYTES:
        return graph.save(model_file).file()
    _embed_weights(graph)
    with replacing(model_file) as scratch:
        scratch.write_bytes(graph.serialize())
    return model_file


def _declare_rank(output: onnx.ValueInfoProto, rank: int) -> None:
    """Give an output a shape of unknown sizes, because ONNX's checker refuses an output that has no shape."""
    element_type = output.type.tensor_type.elem_type
    output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, element_type, [None] * rank))


def _embed_weights(graph: Graph) -> None:
    for tensor in graph.tensors():
        if is_external(tensor):
            tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
