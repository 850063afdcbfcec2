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

_BATCH_NORM_MEAN = 3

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


def normalising_groups_as_instances(node: Node) -> list[onnx.NodeProto]:
    """Return GroupNormalization as an InstanceNormalization in float32, with one channel for each group."""
    new = Replacement(node)
    x, scale, bias = node.proto.input
    group_count = node.attribute("num_groups")
    groups = new.op("Reshape", new.cast(x, np.float32), [0, group_count, -1])
    ones = np.ones(group_count, np.float32)
    normalised = new.op("InstanceNormalization", groups, ones, 0 * ones, epsilon=node.attribute("epsilon"))

    channel_shape = new.op("Concat", [0], new.op("Shape", scale), [-1], axis=0)
    channels = new.op("Reshape", new.op("CastLike", normalised, x), channel_shape)
    scaled = new.op("Mul", channels, new.op("Unsqueeze", scale, [1]))
    shifted = new.op("Add", scaled, new.op("Unsqueeze", bias, [1]))
    return new.giving(new.op("Reshape", shifted, new.op("Shape", x)))


def normalising_batch_in_steps(node: Node) -> list[onnx.NodeProto] | None:
    """Return BatchNormalization in training mode, written out. Its results are the batch and the running statistics."""
    dtype, statistics_dtype = node.dtype(), node.dtype(_BATCH_NORM_MEAN)
    if dtype is None or statistics_dtype is None:
        return None
    new = Replacement(node)
    wide = np.dtype("float64" if dtype == "float64" else "float32")
    x, scale, bias, old_mean, old_variance = (new.cast(name, wide) for name in node.proto.input)

    def by_channel(vector: str) -> str:
        return new.op("Unsqueeze", vector, [1])

    def updated(old: str, current: str) -> str:
        momentum = np.array(node.attribute("momentum"), wide)
        blend = new.op("Add", new.op("Mul", old, momentum), new.op("Mul", current, np.array(1 - momentum, wide)))
        return new.cast(blend, statistics_dtype)

    channels = new.op("Reshape", x, new.op("Concat", [0], new.op("Shape", scale), [-1], axis=0))
    mean = along_axes(new, node, "ReduceMean", channels, [0, 2], keepdims=0)
    centred = new.op("Sub", channels, by_channel(mean))
    variance = along_axes(new, node, "ReduceMean", new.op("Mul", centred, centred), [0, 2], keepdims=0)
    deviation = new.op("Sqrt", new.op("Add", variance, np.array(node.attribute("epsilon"), wide)))
    scaled = new.op("Mul", centred, by_channel(new.op("Div", scale, deviation)))
    result = new.op("Reshape", new.op("Add", scaled, by_channel(bias)), new.op("Shape", x))
    return new.giving(new.cast(result, dtype), updated(old_mean, mean), updated(old_variance, variance))


def log_sum_exp_around_the_maximum(node: Node) -> list[onnx.NodeProto]:
    """Return a ReduceLogSumExp that subtracts the maximum before it takes powers, and adds it to the result."""
    new = Replacement(node)
    x, *axes = node.proto.input

    def finite_maximum(keepdims: int) -> str:
        no_op = node.attribute("noop_with_empty_axes")
        maximum = new.op("ReduceMax", x, *axes, keepdims=keepdims, noop_with_empty_axes=no_op)
        # Subtracting infinity from itself would give NaN.
        return new.op("Where", new.op("IsInf", maximum), new.op("CastLike", 0.0, x), maximum)

    (logarithm,) = new.again([new.op("Sub", x, finite_maximum(keepdims=1)), *axes])
    return new.giving(new.op("Add", logarithm, finite_maximum(node.attribute("keepdims"))))


def indices_without_rows(node: Node) -> list[onnx.NodeProto]:
    """Return the NonZero of a scalar. Its result has a row for each axis, and so none."""
    new = Replacement(node)
    indices = new.op("NonZero", new.op("Reshape", node.input(0), [1]))
    return new.giving(new.op("Gather", indices, []))
