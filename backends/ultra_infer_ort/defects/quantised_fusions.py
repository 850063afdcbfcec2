"""These rules cover quantised patterns for which ONNX Runtime's optimiser picks integer kernels that do not fit.

Switching off the pass that picks those kernels would slow a whole int8 model. So most repairs here keep only the one
node in floats.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.passes import without_passes
from ultra_infer_ort.defects.tracing import readers, source, stored, stored_shape, upstream

_SCALE, _ZERO_POINT = 1, 2
_ACTIVATIONS, _WEIGHTS, _BIAS = range(3)

_MOVING_OPERATORS = frozenset(
    ("Cast", "Dropout", "Expand", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
)
"""The optimiser drops these, or carries quantised values through them."""

_COARSEST_BIAS_STEP = 1 / 64
"""Rounding a bias to this share of the result's step is no worse than the rounding that any integer kernel does."""


def _dequantiser(node: Node, index: int) -> Node | None:
    """Return the DequantizeLinear that an input comes from, if the optimiser can bring the two together."""
    return source(*upstream(node, index, _MOVING_OPERATORS), "DequantizeLinear")


def _result_scale(node: Node) -> NDArray[Any] | None:
    """Return the stored scale with which a node's result is quantised, perhaps after an activation."""
    for reader, _ in readers(node, "QuantizeLinear", "Relu", "Clip"):
        return stored(reader, _SCALE) if reader.op_type == "QuantizeLinear" else _result_scale(reader)
    return None


def _is_quantised_again(node: Node) -> bool:
    """Return whether a QuantizeLinear may read the node's result, perhaps after an activation."""
    for reader, _ in node.consumers():
        if reader.op_type == "QuantizeLinear":
            return True
        if reader.op_type in ("Relu", "Clip", *_MOVING_OPERATORS) and _is_quantised_again(reader):
            return True
    return False


def _in_floats(node: Node) -> list[onnx.NodeProto]:
    """Return the node behind a copy of each dequantised input. The optimiser does not look through a Sum of one."""
    new = Replacement(node)
    inputs = [new.op("Sum", name) if _dequantiser(node, index) else name for index, name in enumerate(node.proto.input)]
    return new.giving(*new.again(inputs))


def _quantises_again_differently(node: Node) -> bool:
    dequantiser = _dequantiser(node, 0)
    quantiser = source(*upstream(dequantiser, 0, _MOVING_OPERATORS), "QuantizeLinear") if dequantiser else None
    if dequantiser is None or quantiser is None:
        return False
    others = [quantiser, dequantiser, *(reader for reader, _ in readers(node, "DequantizeLinear"))]
    return not all(_have_same_parameters(node, other) for other in others)


def _have_same_parameters(first: Node, second: Node) -> bool:
    for index in (_SCALE, _ZERO_POINT):
        if first.input(index) != second.input(index):
            first_values, second_values = stored(first, index), stored(second, index)
            if first_values is None or second_values is None or not np.array_equal(first_values, second_values):
                return False
    return True


def _has_scales_along_another_axis(node: Node) -> bool:
    """The integer kernels take one scale for the activations, and at most one for each channel of the result."""
    activations, weights = _dequantiser(node, _ACTIVATIONS), _dequantiser(node, _WEIGHTS)
    if activations is None or weights is None:
        return False
    if _has_several_scales(activations):
        return True
    if not _has_several_scales(weights):
        return False
    rank = len(stored_shape(weights, 0) or weights.shape(0) or ())
    channel_axis = {"Conv": 0, "Gemm": 0 if node.attribute("transB") else 1, "MatMul": 1}[node.op_type]
    if weights.attribute("block_size") or rank < 2 or (node.op_type == "MatMul" and rank > 2):
        return True
    mover, _ = upstream(node, _WEIGHTS, ("Identity",))
    transpose = mover.producer(_WEIGHTS if mover is node else 0)
    if transpose is not weights:
        if transpose is None or transpose.op_type != "Transpose" or transpose.producer(0) is not weights:
            return True
        channel_axis = transpose.attribute("perm", range(rank)[::-1])[channel_axis]
    return bool(weights.attribute("axis", 1) % rank != channel_axis)


def _has_several_scales(dequantiser: Node) -> bool:
    shape = stored_shape(dequantiser, _SCALE)
    if shape is None:
        shape = dequantiser.shape(_SCALE)
    return shape is not None and any(size != 1 for size in shape)


def _has_weights_in_floats(node: Node) -> bool:
    if _dequantiser(node, _ACTIVATIONS) is None or _dequantiser(node, _WEIGHTS) is not None:
        return False
    return _is_quantised_again(node)


def _has_bias_of_another_scale(node: Node) -> bool:
    """The integer kernels add the bias to the sums of products, so it must have the scale of those."""
    activations, weights = _dequantiser(node, _ACTIVATIONS), _dequantiser(node, _WEIGHTS)
    if activations is None or weights is None:
        return False
    if node.op_type == "MatMul":
        # The optimiser first makes a Gemm of a MatMul and an Add.
        return any(_bias_does_not_fit(add, 1 - at, activations, weights) for add, at in readers(node, "Add"))
    return node.input(_BIAS) is not None and _bias_does_not_fit(node, _BIAS, activations, weights)


def _bias_does_not_fit(node: Node, index: int, activations: Node, weights: Node) -> bool:
    bias = _dequantiser(node, index)
    if bias is None and not _is_quantised_again(node):
        return False
    if bias is not None and bias.dtype(0) != "int32":
        return False
    activation_scale, weight_scale = stored(activations, _SCALE), stored(weights, _SCALE)
    if activation_scale is None or weight_scale is None or activation_scale.size != 1:
        return True
    product_scale = activation_scale.item() * weight_scale.ravel()

    if bias is None:
        result_scale = _result_scale(node)
        return result_scale is None or bool(product_scale.max() > _COARSEST_BIAS_STEP * result_scale.min())
    bias_scale, zero_point = stored(bias, _SCALE), stored(bias, _ZERO_POINT)
    if bias_scale is None or (zero_point is not None and zero_point.any()):
        return True
    if 1 not in (bias_scale.size, product_scale.size) and bias_scale.size != product_scale.size:
        return True
    return not np.allclose(bias_scale.ravel(), product_scale, rtol=1e-4, atol=0)


def _is_softmax_with_uneven_steps(node: Node) -> bool:
    """The integer kernel rounds the number of steps between 0 and 1 down to a whole number."""
    if _dequantiser(node, 0) is None or not _is_quantised_again(node):
        return False
    scale = _result_scale(node)
    return scale is None or scale.size != 1 or not float(np.float32(1) / np.float32(scale.item())).is_integer()


def _is_scaled_unusually(product: Node) -> bool:
    """Return whether a MatMulInteger's result is scaled and shifted by anything but scalars and rows."""
    for scaling, position in readers(product, "Mul"):
        scales = source(scaling, 1 - position, "Mul")
        if scales is None:
            continue
        if not _is_single_scale(scales, 0) or not (_is_single_scale(scales, 1) or _is_stored_row(scales, 1)):
            return True
        if any(add.stored_type(1 - at) and not _is_stored_row(add, 1 - at) for add, at in readers(scaling, "Add")):
            return True
        if not _is_single_scale(scales, 1) and not _has_a_scale_for_each_column(product, scales):
            return True
    return False


def _is_single_scale(node: Node, index: int) -> bool:
    producer = node.producer(index)
    if producer is not None and producer.op_type == "DynamicQuantizeLinear":
        return True
    return stored_shape(node, index) in ((), (1,))


def _is_stored_row(node: Node, index: int) -> bool:
    return len(stored_shape(node, index) or ()) == 1


def _has_a_scale_for_each_column(product: Node, scales: Node) -> bool:
    return (stored_shape(product, _WEIGHTS) or ())[1:] == stored_shape(scales, 1)


DEFECTS = (
    ui.Defect(
        "Conv Gemm MatMul",
        "its integer kernels take the scales of any axis for those of the result's channels",
        when=_has_scales_along_another_axis,
        repair=_in_floats,
    ),
    ui.Defect(
        "Conv ConvTranspose Gemm",
        "its optimiser quantises weights that the model keeps in floats",
        when=_has_weights_in_floats,
        repair=_in_floats,
    ),
    ui.Defect(
        "Conv Gemm MatMul",
        "its integer kernels give the bias the scale of the products",
        when=_has_bias_of_another_scale,
        repair=_in_floats,
    ),
    ui.Defect(
        "Softmax",
        "its integer softmax is too low unless the result's scale divides 1",
        when=_is_softmax_with_uneven_steps,
        repair=_in_floats,
    ),
    ui.Defect(
        "QuantizeLinear",
        "its optimiser merges two roundings with different steps into one",
        when=_quantises_again_differently,
        repair=without_passes("DoubleQDQPairsRemover"),
    ),
    ui.Defect(
        "MatMulInteger",
        "its optimiser fuses an integer product with scales and a bias of any shape",
        when=_is_scaled_unusually,
        repair=without_passes("MatMulIntegerToFloatFusion"),
    ),
)
