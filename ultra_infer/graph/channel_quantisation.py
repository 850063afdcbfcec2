"""Weight matrices in int8 with one scale for each output channel, for layers that read many tokens at once.

Scales in blocks keep an engine off its plain integer matrix product, which is its fastest on many rows. A model
family writes such a weight with `ChannelMatrix`, and a backend recognises the product with `integer_projection`.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.saturation import LARGEST_SAFE_WEIGHT
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array


class ChannelMatrix:
    """A weight matrix of [outputs, inputs]. Making one rounds `values` and writes them into the graph.

    The levels use seven bits, so that the product cannot saturate on an x86 CPU without VNNI.
    """

    def __init__(self, g: GraphBuilder, values: Array) -> None:
        largest = np.abs(values).max(axis=1)
        scales = np.where(largest > 0, largest / LARGEST_SAFE_WEIGHT, 1).astype(np.float32)
        levels = np.rint(values / scales[:, None]).astype(np.int8)
        self._g = g
        self._weight = g.weight("weight", np.ascontiguousarray(levels.T))
        self._scale = g.weight("scale", scales)

    def project(self, x: str) -> str:
        """Write the product of `x`, [..., inputs], with the transposed matrix. Return the result, [..., outputs]."""
        return self._g.op("MatMul", x, self._g.op("DequantizeLinear", self._weight, self._scale, axis=1))


@dataclass(frozen=True)
class IntegerProjection:
    """The parts of a MatMul of floats with stored int8 weights that have a scale for each output."""

    weight: str
    """The name of the stored integers, [inputs, outputs]. None is further than 64 from zero."""
    scale: str
    """The name of the stored scales, [outputs]."""


def integer_projection(node: Node) -> IntegerProjection | None:
    """Return the parts of a MatMul as `ChannelMatrix.project` writes it, or None for any other node."""
    dequantise = node.producer(1) if node.op_type == "MatMul" else None
    if dequantise is None or dequantise.op_type != "DequantizeLinear" or len(dequantise.proto.input) != 2:
        return None
    if (dequantise.stored_type(0), dequantise.stored_type(1)) != (onnx.TensorProto.INT8, onnx.TensorProto.FLOAT):
        return None
    shape = dequantise.stored_shape(0) or ()
    if len(shape) != 2 or dequantise.attribute("axis", 1) != 1 or dequantise.stored_shape(1) != shape[1:]:
        return None

    source = node.producer(0)
    has_quantised_activations = source is not None and source.op_type == "DequantizeLinear"
    levels = dequantise.constant(0)
    if has_quantised_activations or levels is None or not levels.size:
        return None
    if levels.min() < -LARGEST_SAFE_WEIGHT or levels.max() > LARGEST_SAFE_WEIGHT:
        return None
    return IntegerProjection(*dequantise.proto.input)
