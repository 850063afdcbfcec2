"""Functions that tell which precision a graph is stored in."""

import math
from collections import Counter

from onnx import TensorProto

from ultra_infer.ir.graph import Graph

FLOAT_TYPES: dict[str, int] = {
    "fp32": TensorProto.FLOAT,
    "fp16": TensorProto.FLOAT16,
    "bf16": TensorProto.BFLOAT16,
}
"""ONNX's element type for each float precision that a user can ask for."""

_FOUR_BIT_TYPES = (TensorProto.INT4, TensorProto.UINT4)
_QUANTISED_OPERATOR_PREFIXES = (
    "ConvInteger",
    "DequantizeLinear",
    "DynamicQuantize",
    "MatMulInteger",
    "MatMulNBits",
    "QLinear",
)


def is_quantised(graph: Graph) -> bool:
    """Return whether any node of the graph works on quantised values."""
    return any(node.op_type.startswith(_QUANTISED_OPERATOR_PREFIXES) for node in graph.nodes())


def float_precision(graph: Graph) -> str:
    """Return the float type of most weights, or else that of the inputs: 'fp32', 'fp16', 'bf16' or 'fp64'."""
    # An input counts as a single value, so the inputs decide only where there are hardly any weights.
    value_counts: Counter[int] = Counter(value.type.tensor_type.elem_type for value in graph.model.graph.input)
    for tensor in graph.tensors():
        value_counts[tensor.data_type] += math.prod(tensor.dims)

    precisions = {element_type: precision for precision, element_type in FLOAT_TYPES.items()}
    precisions[TensorProto.DOUBLE] = "fp64"
    for element_type, _ in value_counts.most_common():
        if element_type in precisions:
            return precisions[element_type]
    return "fp32"


def stored_precision(graph: Graph) -> str:
    """Return 'int4' or 'int8' for a quantised graph, and the float precision for any other."""
    if not is_quantised(graph):
        return float_precision(graph)
    if any(tensor.data_type in _FOUR_BIT_TYPES for tensor in graph.tensors()):
        return "int4"
    return "int8"
