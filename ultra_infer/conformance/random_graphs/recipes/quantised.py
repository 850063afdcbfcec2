"""Recipes for quantised operators, and for the pairs of QuantizeLinear and DequantizeLinear around others."""

import math
from collections.abc import Sequence

import numpy as np

from ultra_infer.conformance.random_graphs.draft import UNSIGNED, Draft, Operand, Size, require
from ultra_infer.conformance.random_graphs.recipes import elementwise, layout, windows
from ultra_infer.conformance.random_graphs.recipes.registry import operator, pattern

_SCALES = (0.5, 0.25, 0.0625, 0.1, 0.02, 0.013, 1.0)
_BYTES = ("uint8", "int8")


def _scale(draft: Draft, shape: Sequence[int] = ()) -> Operand:
    return draft.literal(draft.numpy_random.choice(_SCALES, tuple(shape)), "float32", 0.96)


def _zero_point(draft: Draft, dtype: str, shape: Sequence[int] = ()) -> Operand:
    options = (0, 128, 128, 100, 255) if dtype in UNSIGNED else (0, 0, 0, -128, 5)
    return draft.literal(draft.numpy_random.choice(options, tuple(shape)), dtype, 0.96)


def _bytes(draft: Draft, dtype: str, shape: Sequence[Size | int], constant: float) -> Operand:
    """Return a tensor that uses the whole range of its type, as quantised ones do."""
    limits = np.iinfo(dtype)
    return draft.filled(
        shape, lambda dims, _: draft.numpy_random.randint(limits.min, limits.max + 1, dims).astype(dtype), constant
    )


def _round_trip(draft: Draft, x: Operand, dtype: str) -> Operand:
    """Quantise and dequantise a tensor. Now and then the two nodes have different scales."""
    scale, zero_point = _scale(draft), draft.maybe(_zero_point(draft, dtype), 0.9)
    quantised = draft.op("QuantizeLinear", x, scale, zero_point)
    return draft.op("DequantizeLinear", quantised, _scale(draft) if draft.chance(0.1) else scale, zero_point)


def _dequantised_weight(draft: Draft, shape: Sequence[int], channel_axis: int) -> Operand:
    """Return stored integers as floats. Their scales may lie along an axis other than the output's channels."""
    dtype = draft.pick("int8", "int8", "uint8")
    axis = draft.pick(None, channel_axis, channel_axis, 1 - channel_axis) if draft.opset >= 13 else None
    per_axis = [] if axis is None else [shape[axis]]
    zero_point = draft.maybe(_zero_point(draft, dtype, per_axis))
    return draft.op("DequantizeLinear", _bytes(draft, dtype, shape, 1), _scale(draft, per_axis), zero_point, axis=axis)


@operator(4)
def quantise_or_dequantise(draft: Draft) -> None:
    x = draft.operand(("float32", *_BYTES), may_be_empty=True)
    dtype = x.dtype if x.dtype in _BYTES else draft.pick(*_BYTES, *_BYTES, "int16", "uint16")
    axis, block_size, shape = None, None, []
    if x.rank and draft.opset >= 13 and draft.chance(0.4):
        axis = draft.axis(x.rank)
        shape = [x.length(axis)]
        if draft.opset >= 21 and draft.chance(0.4):
            block_size = 2
            shape = [x.length(each) for each in range(x.rank)]
            shape[axis] = math.ceil(shape[axis] / block_size)
    op_type = "QuantizeLinear" if x.dtype == "float32" else "DequantizeLinear"
    zero_point = draft.maybe(_zero_point(draft, dtype, shape), 0.8)
    draft.op(op_type, x, _scale(draft, shape), zero_point, axis=axis, block_size=block_size)


@operator(1)
def dynamic_quantise(draft: Draft) -> None:
    draft.multi_op("DynamicQuantizeLinear", 3, draft.operand(["float32"], range(1, 5)))


@operator(3)
def integer_product(draft: Draft) -> None:
    is_convolution = draft.chance(0.5)
    x = draft.operand(_BYTES, [3, 4] if is_convolution else [2, 3])
    if x.arrays:
        x = _bytes(draft, x.dtype, x.shape, 0)
    attributes = windows.window_attributes(draft, x) if is_convolution else {}
    shape = windows.filter_shape(draft, x, attributes) if is_convolution else [x.length(-1), draft.between(1, 5)]
    weights = _bytes(draft, draft.pick(*_BYTES), shape, 0.8)
    x_zero, weight_zero = _zero_point(draft, x.dtype), _zero_point(draft, weights.dtype)
    if draft.chance(0.5):
        op_type = "ConvInteger" if is_convolution else "MatMulInteger"
        draft.op(op_type, x, weights, draft.maybe(x_zero), draft.maybe(weight_zero), **attributes)
        return
    output = (draft.literal(draft.pick(0.7, 4, 30), "float32"), _zero_point(draft, x.dtype))
    bias = draft.maybe(draft.weight("int32", shape[:1])) if is_convolution else None
    op_type = "QLinearConv" if is_convolution else "QLinearMatMul"
    draft.op(op_type, x, _scale(draft), x_zero, weights, _scale(draft), weight_zero, *output, bias, **attributes)


@pattern(7)
def between_round_trips(draft: Draft) -> None:
    """Engines run the node in the middle on integers, or drop a pair that they take for redundant."""
    dtype = draft.pick(*_BYTES)
    x = _round_trip(draft, draft.operand(["float32"], range(1, 5)), dtype)
    middle = draft.pick("nothing", "activation", "move", "pool", "arithmetic", "softmax", "concat")
    if middle == "activation":
        x = elementwise.activate(draft, x)
    elif middle == "move":
        x = layout.rearranged(draft, x)
    elif middle == "pool":
        require(x.rank >= 3)
        x = windows.pooled(draft, x)
    elif middle == "softmax":
        x = draft.op("Softmax", x, axis=draft.axis(x.rank))
    elif middle != "nothing":
        other = _round_trip(draft, draft.tensor(x.dtype, x.shape), dtype)
        x = draft.op("Concat" if middle == "concat" else draft.pick("Add", "Mul", "Sub"), x, other, axis=0)
    _round_trip(draft, x, draft.pick(dtype, dtype, *_BYTES))


@pattern(5)
def quantised_layer(draft: Draft) -> None:
    x = draft.operand(["float32"], range(2, 5))
    dtype = draft.pick(*_BYTES)
    if draft.chance(0.75):
        x = _round_trip(draft, x, dtype)
    if x.rank > 2 and draft.chance(0.5):
        attributes = windows.window_attributes(draft, x)
        shape = windows.filter_shape(draft, x, attributes)
        bias = draft.maybe(draft.weight(x.dtype, shape[:1]))
        y = draft.op("Conv", x, _dequantised_weight(draft, shape, 0), bias, **attributes)
    else:
        weights = _dequantised_weight(draft, [x.length(-1), draft.pick(x.length(-1), 2, 5)], 1)
        y = draft.op("Gemm" if x.rank == 2 and draft.chance(0.4) else "MatMul", x, weights, alpha=draft.maybe(0.5, 0.3))
    if draft.chance(0.3):
        y = elementwise.activate(draft, y)
    if draft.chance(0.6):
        _round_trip(draft, y, dtype)


@pattern(1)
def dynamically_quantised_matmul(draft: Draft) -> None:
    x = draft.operand(["float32"], [2, 3])
    quantised, scale, zero_point = draft.multi_op("DynamicQuantizeLinear", 3, x)
    weights = _bytes(draft, draft.pick(*_BYTES), [x.length(-1), draft.between(1, 4)], 1)
    product = draft.op("MatMulInteger", quantised, weights, zero_point, _zero_point(draft, weights.dtype))
    scales = draft.op("Mul", scale, _scale(draft, draft.pick([], [weights.length(1)])))
    y = draft.op("Mul", elementwise.cast_to(draft, product, "float32"), scales)
    if draft.chance(0.5):
        draft.op("Add", y, draft.weight(y.dtype, draft.broadcastable(y.shape)))
