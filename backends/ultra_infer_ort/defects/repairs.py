"""These repairs compute a node with operators that ONNX Runtime gets right."""

import numpy as np
import onnx

from ultra_infer.graph import Node, Replacement, expand
from ultra_infer_ort.defects.writing import along_axes

SLICE_ENDS, SLICE_STEPS = 2, 4
LARGEST_ENDS = (2**31 - 1, 2**63 - 1)
"""The engine reads these ends of a Slice as "to the last element in the direction of the step"."""

QUERY, KEY, MASK, PAST_KEY = 0, 1, 3, 4
"""The positions of inputs of Attention."""

_VARIANCE_EPSILON = 1e-9
"""What ONNX's definition of MeanVarianceNormalization adds to the standard deviation."""


def slice_with_smaller_ends(node: Node) -> list[onnx.NodeProto]:
    """Return the Slice with no end that the engine misreads. Going backwards, any end beyond the axis gives nothing."""
    new = Replacement(node)
    inputs = list(node.proto.input)
    ends = new.cast(inputs[SLICE_ENDS], np.int64)
    is_largest = new.op("Or", *(new.op("Equal", ends, largest) for largest in LARGEST_ENDS))
    goes_backwards = new.op("Less", new.cast(inputs[SLICE_STEPS], np.int64), 0)
    correction = new.cast(new.op("And", is_largest, goes_backwards), np.int64)
    inputs[SLICE_ENDS] = new.op("Sub", ends, correction)
    # All of a Slice's indices must have one type.
    indices = [new.cast(name, np.int64) if name else "" for name in inputs[1:]]
    return new.giving(*new.again([inputs[0], *indices]))


def attention_with_causal_mask(node: Node) -> list[onnx.NodeProto] | None:
    """Return the Attention with its causal mask as an input. Query i sees the past, and the new keys up to i."""
    if node.input(MASK):
        return expand(node)
    new = Replacement(node)

    def length(position: int) -> str:
        return new.op("Gather", new.op("Shape", node.input(position)), -2)

    past_length = length(PAST_KEY)
    queries = new.op("Range", past_length, new.op("Add", past_length, length(QUERY)), 1)
    keys = new.op("Range", 0, new.op("Add", past_length, length(KEY)), 1)
    inputs = list(node.proto.input)
    inputs[MASK] = new.op("LessOrEqual", keys, new.op("Unsqueeze", queries, [1]))
    return new.giving(*new.again(inputs, is_causal=None))


def lrn_by_pooling(node: Node) -> list[onnx.NodeProto]:
    """Return the LRN with each window of channels summed by itself."""
    new = Replacement(node)
    x, size = node.input(0), node.attribute("size")
    other_axes = len(node.shape(0) or "NCHW") - 2

    def number(name: str) -> np.ndarray:
        return np.array(node.attribute(name), node.dtype())

    # With one more axis in front of them, the channels are the first axis that a pooling slides along.
    squares = along_axes(new, node, "Unsqueeze", new.op("Mul", x, x), [1])
    pads = [(size - 1) // 2, *[0] * other_axes, size // 2, *[0] * other_axes]
    means = new.op("AveragePool", squares, kernel_shape=[size, *[1] * other_axes], pads=pads, count_include_pad=1)
    means = along_axes(new, node, "Squeeze", means, [1])
    base = new.op("Add", new.op("Mul", means, number("alpha")), number("bias"))
    return new.giving(new.op("Div", x, new.op("Pow", base, number("beta"))))


def standardising_with_epsilon(node: Node) -> list[onnx.NodeProto]:
    """Return MeanVarianceNormalization in steps. Centring first avoids the cancellation in ONNX's own definition."""
    new = Replacement(node)
    x, axes = node.proto.input[0], node.attribute("axes")
    centred = new.op("Sub", x, along_axes(new, node, "ReduceMean", x, axes))
    variance = along_axes(new, node, "ReduceMean", new.op("Mul", centred, centred), axes)
    deviation = new.op("Add", new.op("Sqrt", variance), np.array(_VARIANCE_EPSILON, node.dtype()))
    return new.giving(new.op("Div", centred, deviation))


def sigmoid_by_exp(node: Node) -> list[onnx.NodeProto]:
    """Return 1 / (1 + exp(-x)), whose small results keep all their digits."""
    new = Replacement(node)
    exponential = new.op("Exp", new.op("Neg", node.input(0)))
    return new.giving(new.op("Reciprocal", new.op("Add", exponential, 1.0)))
