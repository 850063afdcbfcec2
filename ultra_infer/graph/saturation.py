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
from ultra_infer.ir.tensor import Array

LARGEST_SAFE_WEIGHT = 64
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


@dataclass(frozen=True)
class _Product:
    """Where an operator takes its quantised tensors."""

    activations: _Factor | None
    """This is None if the operator has none, or quantises them itself."""
    weights: tuple[_Factor, ...]
    result_zero_point: int | None = None
    """The input that holds the result's zero point, and so sets the result's type."""

    @property
    def factors(self) -> tuple[_Factor, ...]:
        return (self.activations, *self.weights) if self.activations else self.weights


_DEQUANTISED_WEIGHTS = _Product(None, (_Factor(0, 2),))
_INTEGER_PRODUCT = _Product(_Factor(0, 2), (_Factor(1, 3),))
_REQUANTISED_PRODUCT = _Product(_Factor(0, 2), (_Factor(3, 5),), result_zero_point=7)

_PRODUCTS = {
    ("", "DequantizeLinear"): _DEQUANTISED_WEIGHTS,
    ("", "ConvInteger"): _INTEGER_PRODUCT,
    ("", "MatMulInteger"): _INTEGER_PRODUCT,
    ("", "QLinearConv"): _REQUANTISED_PRODUCT,
    ("", "QLinearMatMul"): _REQUANTISED_PRODUCT,
    ("com.microsoft", "DequantizeLinear"): _DEQUANTISED_WEIGHTS,
    ("com.microsoft", "DynamicQuantizeLSTM"): _Product(None, (_Factor(1, 9), _Factor(2, 11))),
    ("com.microsoft", "DynamicQuantizeMatMul"): _Product(None, (_Factor(1, 3),)),
    ("com.microsoft", "MatMulIntegerToFloat"): _Product(_Factor(0, 4), (_Factor(1, 5),)),
    ("com.microsoft", "QAttention"): _Product(_Factor(0, 6), (_Factor(1, 7),)),
    ("com.microsoft", "QGemm"): _Product(_Factor(0, 2), (_Factor(3, 5),), result_zero_point=8),
    ("com.microsoft", "QLinearConv"): _REQUANTISED_PRODUCT,
}
"""The operators that the rule covers, by domain and name."""


@functools.cache
def lacks_vnni() -> bool:
    """Return whether this is an x86 CPU that is not known to have the VNNI instructions."""
    with contextlib.suppress(OSError):
        if "_vnni" in Path("/proc/cpuinfo").read_text():
            return False
    return platform.machine().lower() in ("x86_64", "amd64")


def _may_saturate(node: Node) -> bool:
    """Return whether the node takes part in an 8-bit product that can overflow on this CPU."""
    product = _PRODUCTS.get((node.domain, node.op_type))
    if product is None or not lacks_vnni():
        return False
    if product is _DEQUANTISED_WEIGHTS and not _is_weight_of_integer_product(node):
        return False

    signed_weights = [factor for factor in product.weights if _dtype_of(node, factor) == "int8"]
    if not signed_weights:
        # In ConvInteger, signed activations with unsigned weights overflow too.
        return node.op_type == "ConvInteger" and node.dtype(0) == "int8"
    return any(_may_be_large(node.constant(factor.values)) for factor in signed_weights)


def _may_be_large(weights: Array | None) -> bool:
    if weights is None:
        return True
    return bool(weights.max(initial=0) > LARGEST_SAFE_WEIGHT or weights.min(initial=0) < -LARGEST_SAFE_WEIGHT)


def _dtype_of(node: Node, factor: _Factor) -> str | None:
    """Return a factor's type. ONNX infers none behind another domain's operator, but the zero point has the same."""
    producer = node.producer(factor.values)
    if producer is not None and producer.op_type == "DynamicQuantizeLinear":
        return "uint8"
    return node.dtype(factor.zero_point) or node.dtype(factor.values)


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
    product = _PRODUCTS[node.domain, node.op_type]
    if not all(_dtype_of(node, factor) for factor in product.factors):
        return None
    replacement = Replacement(node)

    inputs = list(node.proto.input)
    for factor in product.factors:
        inputs += [""] * (factor.zero_point + 1 - len(inputs))  # This makes room for a zero point that is left out.
        if not inputs[factor.zero_point]:
            inputs[factor.zero_point] = _write_default_zero_point(replacement, node, factor)
        if _dtype_of(node, factor) == "int8":
            inputs[factor.values] = _to_unsigned(replacement, inputs[factor.values])
            inputs[factor.zero_point] = _to_unsigned(replacement, inputs[factor.zero_point])

    position = product.result_zero_point
    if position is None or node.dtype(position) != "int8":
        return replacement.giving(*replacement.again(inputs))
    inputs[position] = _to_unsigned(replacement, inputs[position])
    (result,) = replacement.again(inputs)
    return replacement.giving(_to_signed(replacement, result))


def _write_default_zero_point(replacement: Replacement, node: Node, factor: _Factor) -> str:
    """Write zeros of the factor's type: one for each scale of a DequantizeLinear, and otherwise a scalar."""
    zero = onnx.numpy_helper.from_array(np.zeros(1, _dtype_of(node, factor)))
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
    "*",  # A rule that names its operators sees only the standard ones.
    "on an x86 CPU without VNNI, sums of 8-bit products overflow 16 bits",
    when=_may_saturate,
    repair=_with_unsigned_factors,
    devices=("cpu",),
)
"""The rule, for a backend to list among its `defects`."""
