"""These rules cover rare inputs, mostly empty ones, on which a kernel crashes or leaves its result unwritten.

Their repairs put a check into the graph. It fails such a call with an error that names the reason, and lets all other
calls through.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.tracing import is_size, may_be_empty, readers, source, stored, stored_shape

Test: TypeAlias = Callable[[Replacement, Node, str], str]
"""A function that writes a test of a tensor, and returns its result: one bool, which is true if the call must fail."""

_BATCH_AXIS = 1
_SCALE = 1
_STFT_WINDOW, _STFT_FRAME_LENGTH = 2, 3
_FIRST_OPSET_OF_TODAYS_SCAN = 9
_LARGEST_EXACT_DOUBLE = 2.0**53


def _checked(new: Replacement, tensor: str, must_fail: str, reason: str) -> str:
    """Write a copy of the tensor that cannot be computed if `must_fail` is true. ONNX has no operator that asserts."""
    index = new.op("Reshape", new.cast(must_fail, np.int64), [1])
    shape = new.op("Gather", [1], index)
    new.giving()[-1].name = f"{shape}: ort cannot compute this {reason}"  # The engine's error names the node.
    return new.op("Expand", tensor, shape)


def _checking_input(index: int, test: Test, reason: str) -> Callable[[Node], list[onnx.NodeProto]]:
    """Return a repair that fails the calls in which one input meets the test."""

    def repair(node: Node) -> list[onnx.NodeProto]:
        new = Replacement(node)
        inputs = list(node.proto.input)
        inputs[index] = _checked(new, inputs[index], test(new, node, inputs[index]), reason)
        return new.giving(*new.again(inputs))

    return repair


def _is_empty(new: Replacement, node: Node, tensor: str) -> str:
    return new.op("Equal", new.op("Size", tensor), 0)


def _has_empty_batch(new: Replacement, node: Node, tensor: str) -> str:
    return new.op("Equal", new.op("Gather", new.op("Shape", tensor), _BATCH_AXIS), 0)


def _count_empty_axes(new: Replacement, tensor: str, axis: int) -> tuple[str, str]:
    """Write whether one axis is empty, as 0 or 1, and how many of the others are."""
    is_empty = new.cast(new.op("Equal", new.op("Shape", tensor), 0), np.float32)
    own = new.op("Gather", is_empty, axis)
    return own, new.op("Sub", new.op("ReduceSum", is_empty, keepdims=0), own)


def _has_empty_slices(new: Replacement, node: Node, tensor: str) -> str:
    _, others = _count_empty_axes(new, tensor, node.attribute("axis"))
    return new.op("Greater", others, 0.0)


def _has_empty_rows(new: Replacement, node: Node, tensor: str) -> str:
    own, others = _count_empty_axes(new, tensor, -1)
    return new.op("Greater", own, others)


def _has_empty_channels(new: Replacement, node: Node, tensor: str) -> str:
    """This tests the node's first input, so that the tensor which the check copies can be the small scale."""
    empty_batch, others = _count_empty_axes(new, node.proto.input[0], 0)
    return new.op("Greater", others, empty_batch)


def _may_have_empty_channels(node: Node) -> bool:
    shape = node.shape(0)
    return shape is None or any(length < 1 for length in shape[2:])


def _is_zero(new: Replacement, node: Node, tensor: str) -> str:
    return new.op("Equal", new.cast(tensor, np.int64), 0)


def _may_sum_no_products(node: Node) -> bool:
    weights = 3 if node.op_type == "QLinearMatMul" else 1
    dequantiser = source(node, weights, "DequantizeLinear")
    weights_shape = stored_shape(dequantiser, 0) if dequantiser else stored_shape(node, weights)
    if weights_shape is not None and 0 not in weights_shape:
        return False
    return may_be_empty(node, 0, axis=-1) and may_be_empty(node, weights)


def _is_factor_of_no_products(dequantiser: Node) -> bool:
    """The optimiser makes an integer product of a MatMul whose factors are both dequantised."""
    return any(
        position == 0 and source(product, 1, "DequantizeLinear") and _may_sum_no_products(product)
        for product, position in readers(dequantiser, "MatMul")
    )


def _may_have_frames_of_no_length(node: Node) -> bool:
    if node.input(_STFT_WINDOW):
        return may_be_empty(node, _STFT_WINDOW)
    length = stored(node, _STFT_FRAME_LENGTH)
    return node.input(_STFT_FRAME_LENGTH) is not None and (length is None or not length.all())


def _checking_frame_length(node: Node) -> list[onnx.NodeProto]:
    if node.input(_STFT_WINDOW):
        return _checking_input(_STFT_WINDOW, _is_empty, "for an empty window")(node)
    new = Replacement(node)
    inputs = list(node.proto.input)
    inputs[0] = _checked(new, inputs[0], _is_zero(new, node, inputs[_STFT_FRAME_LENGTH]), "for frames of no length")
    return new.giving(*new.again(inputs))


def _checking_magnitude(node: Node) -> list[onnx.NodeProto]:
    """Return the node with a check that no result is so large that a double may have rounded it."""
    new = Replacement(node)
    (result,) = new.again(list(node.proto.input))
    is_exact = new.op("Less", new.op("Abs", new.cast(result, np.float32)), _LARGEST_EXACT_DOUBLE)
    inexact_count = new.op("ReduceSum", new.cast(new.op("Not", is_exact), np.float32), keepdims=0)
    copy = _checked(new, result, new.op("Greater", inexact_count, 0.0), "for results beyond 2 ** 53")
    return new.giving(new.op("Reshape", copy, new.op("Shape", result), **_zero_means_zero(node)))


def _zero_means_zero(node: Node) -> dict[str, int]:
    return {"allowzero": 1} if node.opset >= 14 else {}


DEFECTS = (
    ui.Defect(
        "GRU",
        "its GRU crashes on an empty input",
        when=lambda node: may_be_empty(node, 0),
        repair=_checking_input(0, _is_empty, "for an empty input"),
        devices=("cpu",),
    ),
    ui.Defect(
        "LSTM",
        "its LSTM crashes on an empty batch",
        when=lambda node: may_be_empty(node, 0, axis=_BATCH_AXIS),
        repair=_checking_input(0, _has_empty_batch, "for an empty batch"),
        devices=("cpu",),
    ),
    ui.Defect(
        "InstanceNormalization",
        "it crashes on normalising empty channels",
        when=_may_have_empty_channels,
        repair=_checking_input(_SCALE, _has_empty_channels, "for empty channels"),
        devices=("cpu",),
    ),
    ui.Defect(
        "Unique",
        "it crashes on comparing empty slices",
        when=lambda node: node.attribute("axis") is not None and may_be_empty(node, 0),
        repair=_checking_input(0, _has_empty_slices, "for empty slices"),
    ),
    ui.Defect(
        "STFT",
        "it crashes on frames of no length",
        when=_may_have_frames_of_no_length,
        repair=_checking_frame_length,
    ),
    ui.Defect(
        "MatMulInteger QLinearMatMul",
        "it leaves an integer product unwritten if the inner dimension is zero",
        when=_may_sum_no_products,
        repair=_checking_input(0, _has_empty_rows, "for an inner dimension of zero"),
    ),
    ui.Defect(
        "DequantizeLinear",
        "it leaves a fused integer product unwritten if the inner dimension is zero",
        when=_is_factor_of_no_products,
        repair=_checking_input(0, _has_empty_rows, "for an inner dimension of zero"),
        devices=("cpu",),
    ),
    ui.Defect(
        "Scan",
        "its Scan of operator set 8 leaves the state unwritten after no steps",
        when=lambda node: node.opset < _FIRST_OPSET_OF_TODAYS_SCAN,
        repair=_checking_input(-1, _is_empty, "for an empty sequence"),
    ),
    ui.Defect(
        "ReduceProd",
        "it multiplies int64 as doubles",
        when=lambda node: not is_size(node, 0) and node.dtype() == "int64",
        repair=_checking_magnitude,
    ),
)
