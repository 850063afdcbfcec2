"""This module helps the repairs to write nodes that the engine reads in whichever operator set the model has."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from ultra_infer.graph import Node, Replacement
from ultra_infer_openvino.true_division import TRUE_DIVISION

NewNodes: TypeAlias = list[onnx.NodeProto] | None
"""The nodes to put in a node's place, or None if the repair does not suit that node."""

Integers: TypeAlias = str | Sequence[int] | NDArray[Any]
"""A vector of int64: a tensor's name, or its values."""

_FIRST_OPSET_WITH_AXES_INPUT = 13
_FIRST_OPSET_WITH_REDUCE_AXES_INPUT = 18


class Writer(Replacement):
    """A `Replacement` with shorthands. `op` adds a node, `again` repeats the original, and `giving` ends the repair."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node
        self.dtype = node.dtype() or "float32"
        """The type of the first input. If it is not known and this guess is wrong, the engine refuses the types."""

    def number(self, value: ArrayLike) -> NDArray[Any]:
        """Return a constant in the type of the node's first input."""
        return np.array(value, self.dtype)

    def sizes(self, value: str, axes: int | Sequence[int]) -> str:
        """Add the length of one axis as a scalar, or those of several as a vector."""
        return self.op("Gather", self.op("Shape", value), axes)

    def unsqueeze(self, value: str, axes: Sequence[int]) -> str:
        """Add axes of length 1."""
        return self._with_axes("Unsqueeze", value, axes, _FIRST_OPSET_WITH_AXES_INPUT)

    def squeeze(self, value: str, axes: Sequence[int]) -> str:
        """Remove axes of length 1."""
        return self._with_axes("Squeeze", value, axes, _FIRST_OPSET_WITH_AXES_INPUT)

    def reduce(self, op_type: str, value: str, axes: Sequence[int], keepdims: int = 1) -> str:
        """Add a reduction over the axes."""
        since = _FIRST_OPSET_WITH_AXES_INPUT if op_type == "ReduceSum" else _FIRST_OPSET_WITH_REDUCE_AXES_INPUT
        return self._with_axes(op_type, value, axes, since, keepdims=keepdims)

    def reshape(self, value: str, shape: Integers) -> str:
        """Add a Reshape in which a size of 0 means 0. The engine honours `allowzero` in any operator set."""
        return self.op("Reshape", value, shape, allowzero=1)

    def along(self, vector: str, axis: int, rank: int) -> str:
        """Shape a vector so that it broadcasts along one axis of a tensor of this rank."""
        later_axes = range(1, rank - axis % rank)
        return self.unsqueeze(vector, later_axes) if later_axes else vector

    def pad_image(self, value: str, before: Integers, after: Integers, fill: NDArray[Any]) -> str:
        """Pad the axes that follow the batch and the channels. Negative amounts crop."""
        return self.op("Pad", value, self.op("Concat", [0, 0], before, [0, 0], after, axis=0), fill)

    def at_least(self, integers: Integers, lowest: int) -> str:
        """Add the larger of each integer and `lowest`. Older versions of Max take no integers."""
        return self.op("Where", self.op("Less", integers, lowest), lowest, integers)

    def divide(self, dividend: str | NDArray[Any], divisor: str | NDArray[Any]) -> str:
        """Add a correctly rounded division, which the engine will not turn into a product with the reciprocal."""
        self.op("Div", dividend, divisor)
        quotient = self._new_nodes[-1].output[0] = self._unused_name(TRUE_DIVISION)
        return self.op("Identity", quotient)  # The marked name must survive `giving`.

    def barrier(self, value: str, dtype: str | None = None) -> str:
        """Add a node that changes nothing, but that the engine's optimiser neither removes nor sees through.

        `dtype` is the value's type, if it is not that of the node's first input.
        """
        return self.op("Or" if (dtype or self.dtype) == "bool" else "Max", value, value)

    def copy_of(self, other: onnx.NodeProto, inputs: Sequence[str]) -> list[str]:
        """Add a copy of any node that reads `inputs`, and return its outputs. One that is left out stays so."""
        return self._add_copy(other, inputs, changed={})

    def loop_body(self, write: Callable[..., Sequence[str]], state_types: Sequence[tuple[str, int]]) -> onnx.GraphProto:
        """Return the body for a Loop. `write` gets the names of its inputs, and returns its outputs.

        `state_types` has the type and the rank of each carried value, since the engine does not work out the ranks.
        """
        inputs = []
        for dtype, rank in [("int64", 0), ("bool", 0), *state_types]:
            element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            inputs.append(onnx.helper.make_tensor_value_info(self._unused_name("input"), element_type, [None] * rank))
        outer_nodes, self._new_nodes = self._new_nodes, []
        results = [self.op("Identity", result) for result in write(*(value.name for value in inputs))]
        body_nodes, self._new_nodes = self._new_nodes, outer_nodes
        outputs = [onnx.helper.make_empty_tensor_value_info(result) for result in results]
        return onnx.helper.make_graph(body_nodes, self._unused_name("body"), inputs, outputs)

    def _with_axes(self, op_type: str, value: str, axes: Sequence[int], input_since: int, **attributes: Any) -> str:
        if self.node.opset >= input_since:
            return self.op(op_type, value, list(axes), **attributes)
        return self.op(op_type, value, axes=list(axes), **attributes)


def keep_apart(node: Node) -> NewNodes:
    """Repair a node that the optimiser wrongly merges with those that read it, by putting a barrier after it."""
    new = Writer(node)
    result, *other_results = new.again(node.proto.input)
    return new.giving(new.barrier(result, node.output_dtype()), *other_results)


def keep_apart_from_input(node: Node) -> NewNodes:
    """Repair a node that the optimiser wrongly merges with the one before it, by putting a barrier between them."""
    new = Writer(node)
    values, *other_inputs = node.proto.input
    return new.giving(*new.again([new.barrier(values), *other_inputs]))
