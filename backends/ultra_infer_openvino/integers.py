"""This module finds the integers in a graph on which OpenVINO's arithmetic can go wrong.

OpenVINO computes all wide integers as int32, and several operators on integers through float32. That is harmless for
shapes and indices, which is what most integers in a model are. The functions here tell those from the rest, by
following where a value comes from and where it goes. The defect rules use them at load, and `integer_checks` uses
them to decide what to check at each call.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from ultra_infer.graph import Node

Use: TypeAlias = tuple[Node, int]
"""A node that reads a tensor, and the position among its inputs at which it does."""

NARROWED_DTYPES = ("int64", "uint64", "uint32")
"""The types that the engine computes as int32."""

EXACT_IN_FLOAT32 = 2**24
"""float32 holds every integer up to this one."""

ADDITIONS = ("Add", "Sub", "Sum")
ACCUMULATIONS = ("CumSum", "ReduceL1", "ReduceMean", "ReduceSum")
MULTIPLICATIONS = ("Mul", "Pow", "MatMul", "Gemm", "Einsum", "ReduceProd", "ReduceSumSquare", "ReduceL2")
COMPUTED_IN_FLOAT32 = frozenset(
    {
        *ACCUMULATIONS,
        *MULTIPLICATIONS,
        "Div",
        "Mod",
        "ReduceMax",
        "ReduceMin",
        "Relu",
        "Clip",
        "Range",
        "ReverseSequence",
        "PRelu",
        "Resize",
    }
    - {"Mul"}
)
"""The operators that the engine computes through float32, even on integers."""

_BOUND_INPUTS = {"Slice": (1, 2, 4), "NonMaxSuppression": (2,), "Loop": (0,)}
"""By operator, the inputs that are bounds. There, any value past the size of a tensor means the same."""

_SIZE_INPUTS = _BOUND_INPUTS | {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Reshape": (1,),
    "Resize": (3,),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
}
"""By operator, the inputs that are sizes, axes or bounds."""

_SHAPE_READERS = ("Shape", "Size")

_VALUE_MOVERS = frozenset(
    {"Identity", "Unsqueeze", "Squeeze", "Reshape", "Concat", "Gather", "Slice", "Where", "Expand", "Min"}
)
"""The operators that select or rearrange values, and compute no new ones."""


def magnitude(array: NDArray[Any]) -> int:
    """Return the size of the largest integer. A negative one counts one less, so that the lowest int32 fits int32."""
    if not array.size:
        return 0
    return max(-1 - int(array.min()), int(array.max()))


def computes_on_data(node: Node) -> bool:
    """Return False for arithmetic on shapes, and for arithmetic whose result is only ever a size or a bound."""
    if _is_computed_from_shapes(node):
        return False
    if node.is_result():
        return True
    return not _all_paths_end_at(node.consumers(), _SIZE_INPUTS, may_pass=_has_non_float_output)


def is_only_a_bound(uses: Iterable[Use]) -> bool:
    """Return whether a tensor with these uses only ever serves, unchanged, as a bound such as the end of a Slice."""
    return _all_paths_end_at(uses, _BOUND_INPUTS, may_pass=_only_moves_values)


def stores_integer_above(limit: int, dtypes: Iterable[str]) -> Callable[[Node], bool]:
    """Return a test for whether a node has a stored integer of one of `dtypes`, with a magnitude above `limit`.

    An operand that is only ever a bound does not count.
    """
    onnx_types = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in dtypes}

    def has_large_operand(node: Node, position: int) -> bool:
        if node.stored_type(position) not in onnx_types:
            return False
        values = node.constant(position)
        return values is not None and magnitude(values) > limit and not is_only_a_bound([(node, position)])

    def has_large_value_attribute(node: Node) -> bool:
        # Any other Constant is judged as an operand of the nodes that read it.
        if node.op_type != "ConstantOfShape" and not (node.op_type == "Constant" and node.is_result()):
            return False
        value = node.attribute("value")
        if value is None or value.data_type not in onnx_types or value.external_data:
            return False
        return magnitude(onnx.numpy_helper.to_array(value)) > limit

    def test(node: Node) -> bool:
        positions = range(len(node.proto.input))
        return any(has_large_operand(node, position) for position in positions) or has_large_value_attribute(node)

    return test


def integer_nodes_downstream(uses: Iterable[Use]) -> Iterator[Node]:
    """Yield the nodes that a tensor's values reach from these uses, for as long as they are integers and not sizes."""
    pending = list(uses)
    visited = set()
    while pending:
        node, position = pending.pop()
        if node in visited or node.op_type in _SHAPE_READERS or position in _SIZE_INPUTS.get(node.op_type, ()):
            continue
        if "int" not in (node.output_dtype() or ""):
            continue
        visited.add(node)
        yield node
        for output in range(len(node.proto.output)):
            pending += node.consumers(output)


def _all_paths_end_at(
    uses: Iterable[Use], final_inputs: Mapping[str, tuple[int, ...]], may_pass: Callable[[Node], bool]
) -> bool:
    """Return whether every path from these uses ends at one of `final_inputs`, which are listed by operator.

    On its way, a path may only go through nodes that `may_pass` accepts, and may not leave the graph as an output.
    """
    pending = list(uses)
    visited = set()
    while pending:
        node, position = pending.pop()
        if node in visited or position in final_inputs.get(node.op_type, ()):
            continue
        visited.add(node)
        for output in range(len(node.proto.output)):
            if not may_pass(node) or node.is_result(output):
                return False
            pending += node.consumers(output)
    return True


def _has_non_float_output(node: Node) -> bool:
    dtype = node.output_dtype()
    return dtype is not None and "float" not in dtype


def _only_moves_values(node: Node) -> bool:
    if node.op_type == "Cast":
        return node.output_dtype() in NARROWED_DTYPES
    return node.op_type in _VALUE_MOVERS


def _is_computed_from_shapes(node: Node) -> bool:
    """Return whether the node's inputs come only from shapes and stored values, with at least one shape among them."""
    pending = [node]
    visited = {node}
    reads_a_shape = False
    while pending:
        current = pending.pop()
        if current.op_type in _SHAPE_READERS:
            reads_a_shape = True
            continue
        for position, name in enumerate(current.proto.input):
            producer = current.producer(position)
            if producer is None:
                is_graph_input = bool(name) and current.stored_type(position) is None
                if is_graph_input:
                    return False
            elif producer not in visited:
                visited.add(producer)
                pending.append(producer)
    return reads_a_shape
