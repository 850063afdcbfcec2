"""Rotated weight matrices of eight bits, with one scale for each row.

The levels are unsigned. An x86 CPU without VNNI multiplies two unsigned bytes exactly, where signed weights of eight
bits could saturate. A backend recognises the product with `row_projection`, so the two must change together.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from ultra_infer.graph.block_quantisation import INT8_ZERO_POINT
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.quantising import LEVELS, SCALE, ZERO_POINT, transposed_weights_of
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array

ROTATED_SUFFIX = "/rotated"
"""This ends the name of a tensor that holds the rotation of the one with the plain name."""

_LARGEST_OFFSET = 127


class RowMatrix:
    """A weight matrix of [outputs, inputs]. Making one rounds `values` and writes them into the graph.

    It is stored transposed, as an integer product reads it, so that loading it takes no second copy.
    """

    def __init__(self, g: GraphBuilder, values: Array) -> None:
        levels, scales = _round_rows(values)
        self._g = g
        self._weight = g.weight("weight", np.ascontiguousarray(levels.T))
        self._scale = g.weight("scale", scales)
        self._zero_point = g.weight("zero", np.full(len(values), INT8_ZERO_POINT, np.uint8))

    def project(self, x: str) -> str:
        """Write the product of `x`, [..., inputs], with the transposed matrix. Return the result, [..., outputs]."""
        g = self._g
        return g.op("MatMul", x, g.op("DequantizeLinear", self._weight, self._scale, self._zero_point, axis=1))


class RowTable:
    """Like `RowMatrix`, but stored as [outputs, inputs], so that its rows can be looked up too."""

    def __init__(self, g: GraphBuilder, values: Array) -> None:
        levels, scales = _round_rows(values)
        self._g = g
        self._weight = g.weight("weight", levels)
        self._scale = g.weight("scale", scales)
        self._zero_point = g.weight("zero", np.full(len(values), INT8_ZERO_POINT, np.uint8))

    def project(self, x: str) -> str:
        """Write the product of `x`, [..., inputs], with the transposed matrix. Return the result, [..., outputs]."""
        g = self._g
        weight = g.op("DequantizeLinear", self._weight, self._scale, self._zero_point, axis=0)
        return g.op("MatMul", x, g.op("Transpose", weight, perm=[1, 0]))

    def look_up(self, ids: str) -> str:
        """Write an embedding look-up of the rows `ids`, [batch, tokens]. Return them in fp32."""
        g = self._g
        levels = g.op("Cast", g.op("Gather", self._weight, ids), to=onnx.TensorProto.FLOAT)
        scales = g.op("Unsqueeze", g.op("Gather", self._scale, ids), [2])
        return g.op("Mul", g.op("Sub", levels, float(INT8_ZERO_POINT)), scales)


def _round_rows(values: Array) -> tuple[Array, Array]:
    """Return the levels of a matrix, and the scale of each row."""
    largest = np.maximum(values.max(axis=1), -values.min(axis=1))
    scales = np.where(largest > 0, largest / _LARGEST_OFFSET, 1).astype(np.float32)
    levels = values / scales[:, None]
    np.rint(levels, out=levels)
    levels += INT8_ZERO_POINT
    return levels.astype(np.uint8), scales


@dataclass(frozen=True)
class RowProjection:
    """The parts of a MatMul with stored bytes, which lie around 128 and have a scale for each output."""

    weight: str
    """The name of the stored bytes."""
    scale: str
    """The name of the stored scales, [outputs]."""
    shape: tuple[int, ...]
    """The shape of the weights: [outputs, inputs]."""
    is_transposed: bool
    """Whether the bytes are stored as [inputs, outputs]."""
    has_standard_input: bool
    """Whether the features of each token are known to be close to a standard normal distribution."""


def row_projection(node: Node) -> RowProjection | None:
    """Return the parts of a MatMul as `RowMatrix` or `RowTable` writes it, or None for any other node."""
    if node.op_type != "MatMul":
        return None
    # A table is transposed by a node of the graph. A matrix needs no such node, since it is stored transposed.
    dequantise = transposed_weights_of(node)
    is_transposed = dequantise is None
    if is_transposed:
        dequantise = node.producer(1)
    if dequantise is None or dequantise.op_type != "DequantizeLinear" or dequantise.attribute("block_size", 0):
        return None
    axis_of_outputs = 1 if is_transposed else 0
    if dequantise.attribute("axis", 1) != axis_of_outputs:
        return None
    types = [dequantise.stored_type(position) for position in (LEVELS, SCALE, ZERO_POINT)]
    if types != [onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8]:
        return None
    stored_shape = dequantise.stored_shape(LEVELS) or ()
    shape = stored_shape[::-1] if is_transposed else stored_shape
    if len(shape) != 2 or dequantise.stored_shape(SCALE) != shape[:1]:
        return None
    if not np.all(dequantise.constant(ZERO_POINT) == INT8_ZERO_POINT):
        return None

    source = node.producer(0)
    if source is not None and source.op_type == "DequantizeLinear":  # The model has rounded its activations itself.
        return None
    weight, scale, _ = dequantise.proto.input
    return RowProjection(weight, scale, shape, is_transposed, _is_rotated_and_normalised(source))


def _is_rotated_and_normalised(source: Node | None) -> bool:
    if source is None or source.op_type != "RMSNormalization" or not source.stem.endswith(ROTATED_SUFFIX):
        return False
    return bool(np.all(source.constant(1) == 1))
