"""Weight matrices in fp32, fp16, int8 or int4, with the standard operators that read them.

A model family writes a weight with `Matrix`. A backend that has a kernel for block-quantised weights recognises the
product again with `quantised_projection`, so the two must change together.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from ultra_infer.graph.block_quantisation import INT8_ZERO_POINT, QUANTISED_PRECISIONS, block_size_for, quantise
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array

_BITS: dict[int | None, int] = {onnx.TensorProto.UINT8: 8, onnx.TensorProto.UINT4: 4}
"""The width of each element type that `Matrix` stores quantised weights in."""

# The inputs of DequantizeLinear, by position.
LEVELS, SCALE, ZERO_POINT = range(3)


class Matrix:
    """A weight matrix of [outputs, inputs]. Making one writes `values` into the graph at once, in `precision`."""

    def __init__(self, g: GraphBuilder, values: Array, precision: str) -> None:
        self._g = g
        self._precision = precision
        self._width = values.shape[1]
        if precision in QUANTISED_PRECISIONS:
            self._block_size = block_size_for(self._width, precision)
            quantised = quantise(values, self._block_size, precision)
            self._weight = g.weight("weight", quantised.levels)
            self._scale = g.weight("scale", quantised.scales)
            self._zero_point = g.weight("zero", quantised.zero_points)
        elif precision == "fp16":
            self._weight = g.weight("weight", values.astype(np.float16))
        else:
            self._weight = g.weight("weight", values)

    def project(self, x: str) -> str:
        """Write the product of `x`, [..., inputs], with the transposed matrix. Return the result, [..., outputs]."""
        g = self._g
        weight = self._weight
        if self._precision in QUANTISED_PRECISIONS:
            weight = g.op(
                "DequantizeLinear", weight, self._scale, self._zero_point, axis=1, block_size=self._block_size
            )
        elif self._precision == "fp16":
            weight = g.op("Cast", weight, to=onnx.TensorProto.FLOAT)
        return g.op("MatMul", x, g.op("Transpose", weight, perm=[1, 0]))

    def look_up(self, ids: str) -> str:
        """Write an embedding look-up of the rows `ids`, [batch, tokens]. Return them in fp32, [batch, tokens, inputs].

        Only those rows are widened to floats. An int4 matrix cannot be used so, since Gather does not take that type.
        """
        g = self._g
        rows = g.op("Gather", self._weight, ids)
        if self._precision == "fp32":
            return rows
        rows = g.op("Cast", rows, to=onnx.TensorProto.FLOAT)
        if self._precision not in QUANTISED_PRECISIONS:
            return rows

        # In the shape that Reshape takes, a 0 keeps the size of that axis.
        centred = g.op("Sub", rows, float(INT8_ZERO_POINT))
        blocks = g.op("Reshape", centred, [0, 0, self._width // self._block_size, self._block_size])
        scales = g.op("Unsqueeze", g.op("Gather", self._scale, ids), [3])
        scaled = g.op("Mul", blocks, scales)
        return g.op("Reshape", scaled, [0, 0, self._width])


@dataclass(frozen=True)
class QuantisedProjection:
    """The parts of a MatMul with the transpose of stored weights, which are quantised in blocks along each row."""

    weight: str
    """The name of the stored integers."""
    scale: str
    """The name of the stored scales, one for each block."""
    zero: str
    """The name of the stored zero points, one for each block."""
    shape: tuple[int, ...]
    """The shape of the weights: [outputs, inputs]."""
    bits: int
    block: int
    """How many neighbours in a row share a scale and a zero point."""
    centred: bool
    """Whether the weights have 8 bits, and every zero point is the middle of that range."""


def quantised_projection(node: Node) -> QuantisedProjection | None:
    """Return the parts of a MatMul as `Matrix.project` writes it for int8 or int4, or None for any other node."""
    dequantise = transposed_weights_of(node)
    if dequantise is None or dequantise.attribute("axis", 1) != 1:
        return None

    weight_type = dequantise.stored_type(LEVELS)
    block_size = dequantise.attribute("block_size", 0)
    if weight_type not in _BITS or not block_size:
        return None
    if dequantise.stored_type(SCALE) != onnx.TensorProto.FLOAT or dequantise.stored_type(ZERO_POINT) != weight_type:
        return None
    shape = dequantise.shape(LEVELS) or ()
    if shape[1] % block_size:
        return None

    bits = _BITS[weight_type]
    centred = bits == 8 and bool(np.all(dequantise.constant(ZERO_POINT) == INT8_ZERO_POINT))
    weight, scale, zero_point = dequantise.proto.input
    return QuantisedProjection(weight, scale, zero_point, shape, bits, block_size, centred)


def transposed_weights_of(node: Node) -> Node | None:
    """Return the innermost node of MatMul(x, Transpose(DequantizeLinear(...))), if `node` is such a MatMul."""
    if node.op_type != "MatMul":
        return None
    transpose = node.producer(1)
    if transpose is None or transpose.op_type != "Transpose" or transpose.attribute("perm", []) != [1, 0]:
        return None
    dequantise = transpose.producer(0)
    if dequantise is None or dequantise.op_type != "DequantizeLinear":
        return None
    return dequantise
