"""A defect rule that several engines share: 8-bit products overflow on an x86 CPU without VNNI.

Without those instructions, x86 multiplies unsigned by signed bytes and adds each pair of products in 16 bits, which
can saturate. Two unsigned factors avoid that. So the repair adds 128 to each signed factor and to its zero point,
which leaves the values that they stand for unchanged.
"""

import contextlib
import functools
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ultra_infer.contract.defects import Defect
from ultra_infer.graph.rewriting import Replacement
from ultra_infer.ir.node import Node

_LARGEST_SAFE_WEIGHT = 64
"""The sum of two products of this and 255 still fits in 16 bits."""
_SIGN_OFFSET = 128
"""Adding this maps the range of int8 onto that of uint8."""

_PRODUCT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LAYOUT_OPERATORS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Factor:
    """The positions, among a node's inputs, of a quantised tensor and of its zero point."""

    values: int
    zero_point: int


_FACTORS = {
    "DequantizeLinear": (_Factor(values=0, zero_point=2),),
    "ConvInteger": (_Factor(values=0, zero_point=2), _Factor(values=1, zero_point=3)),
    "MatMulInteger": (_Factor(values=0, zero_point=2), _Factor(values=1, zero_point=3)),
    "QLinearConv": (_Factor(values=0, zero_point=2), _Factor(values=3, zero_point=5)),
    "QLinearMatMul": (_Factor(values=0, zero_point=2), _Factor(values=3, zero_point=5)),
}
"""The quantised inputs of each operator that the rule covers. The weights come last."""
_RESULT_ZERO_POINT = 7
"""The input of QLinearConv and QLinearMatMul that holds the result's zero point, and so sets the result's type."""


@functools.cache
def lacks_vnni() -> bool:
    """Return whether this is an x86 CPU that is not known to have the VNNI instructions."""
    with contextlib.suppress(OSError):
        if "_vnni" in Path("/proc/cpuinfo").read_text():
            return False
    return platform.machine().lower() in ("x86_64", "amd64")


def _may_saturate(node: Node) -> bool:
    """Return whether the node takes part in an 8-bit product that can overflow on this CPU."""
    if not lacks_vnni():
        return False
    if node.op_type == "DequantizeLinear" and not _is_weight_of_integer_product(node):
        return False

    weight_position = _FACTORS[node.op_type][-1].values
    if node.dtype(weight_position) != "int8":
        # In ConvInteger, signed activations with unsigned weights overflow too.
        return node.op_type == "ConvInteger" and node.dtype(0) == "int8"

    weights = node.constant(weight_position)
    if weights is None:
        return True
    return bool(weights.max(initial=0) > _LARGEST_SAFE_WEIGHT or weights.min(initial=0) < -_LARGEST_SAFE_WEIGHT)


def _is_weight_of_integer_product(node: Node) -> bool:
    """Return whether the node's output, perhaps rearranged, is multiplied with quantised activations.

    An engine fuses such a product with its DequantizeLinear nodes, and computes it in integers.
    """
    for consumer, position in node.consumers():
        if consumer.op_type in _LAYOUT_OPERATORS and _is_weight_of_integer_product(consumer):
            return True
        is_weight = consumer.op_type in _PRODUCT_OPERATORS and position == 1
        if is_weight and _gives_quantised_activations(consumer.producer(0)):
            return True
    return False


def _gives_quantised_activations(node: Node | None) -> bool:
    """Return whether the node's output comes from dequantised activations, with no product in between."""
    # Engines carry integers through whatever lies between a DequantizeLinear and the next product.
    while node is not None and node.op_type != "DequantizeLinear":
        if node.op_type in _PRODUCT_OPERATORS:
            return False
        node = node.producer(0)
    if node is None or node.stored_type(0) is not None:
        return False

    # The rows of a stored table are weights too, and are widened to floats.
    source = node.producer(0)
    reads_stored_table = source is not None and source.op_type == "Gather" and source.stored_type(0)
    return not reads_stored_table


def _with_unsigned_factors(node: Node) -> list[onnx.NodeProto] | None:
    """Return nodes that give the same result from uint8 factors, or None if a factor's type is not known."""
    factors = _FACTORS[node.op_type]
    if not all(node.dtype(factor.values) for factor in factors):
        return None
    replacement = Replacement(node)

    inputs = [*node.proto.input, "", ""]  # This makes room for zero points that the node leaves out.
    for factor in factors:
        if not inputs[factor.zero_point]:
            inputs[factor.zero_point] = _write_default_zero_point(replacement, node, factor)
        if node.dtype(factor.values) == "int8":
            inputs[factor.values] = _to_unsigned(replacement, inputs[factor.values])
            inputs[factor.zero_point] = _to_unsigned(replacement, inputs[factor.zero_point])

    result_is_signed = node.dtype(_RESULT_ZERO_POINT) == "int8"
    if result_is_signed:
        inputs[_RESULT_ZERO_POINT] = _to_unsigned(replacement, inputs[_RESULT_ZERO_POINT])
    while not inputs[-1]:
        inputs.pop()

    (result,) = replacement.again(inputs)
    if result_is_signed:
        result = _to_signed(replacement, result)
    return replacement.giving(result)


def _write_default_zero_point(replacement: Replacement, node: Node, factor: _Factor) -> str:
    """Write zeros of the factor's type: one for each scale of a DequantizeLinear, and otherwise a scalar."""
    zero = onnx.numpy_helper.from_array(np.zeros(1, node.dtype(factor.values)))
    if node.op_type == "DequantizeLinear":
        scale_shape = replacement.op("Shape", node.input(1))
        return replacement.op("ConstantOfShape", scale_shape, value=zero)
    scalar_shape = np.zeros(0, np.int64)
    return replacement.op("ConstantOfShape", scalar_shape, value=zero)


def _to_unsigned(replacement: Replacement, tensor: str) -> str:
    shifted = replacement.op("Add", replacement.cast(tensor, np.int32), np.int32(_SIGN_OFFSET))
    return replacement.cast(shifted, np.uint8)


def _to_signed(replacement: Replacement, tensor: str) -> str:
    shifted = replacement.op("Add", replacement.cast(tensor, np.int32), np.int32(-_SIGN_OFFSET))
    return replacement.cast(shifted, np.int8)


SATURATION = Defect(
    " ".join(_FACTORS),
    "on an x86 CPU without VNNI, sums of 8-bit products overflow 16 bits",
    when=_may_saturate,
    repair=_with_unsigned_factors,
    devices=("cpu",),
)
"""The rule, for a backend to list among its `defects`."""
