"""Without VNNI, x86 adds pairs of unsigned-by-signed 8-bit products in 16 bits. Two unsigned factors avoid that."""

import contextlib
import functools
import platform
from pathlib import Path

import numpy as np
import onnx

from ultra_infer.contract.defects import Defect
from ultra_infer.graph.rewriting import Replacement
from ultra_infer.ir.node import Node

_SAFE = 64
"""Two products of this and 255 fit in 16 bits."""
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVERS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_FACTORS = {
    "DequantizeLinear": ((0, 2),),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), ((0, 2), (1, 3))),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), ((0, 2), (3, 5))),
}
"""The positions of each factor and of its zero point. The weights come last."""
_RESULT_ZERO = 7


@functools.cache
def lacks_vnni() -> bool:
    """Whether this is an x86 CPU that is not known to have those instructions."""
    with contextlib.suppress(OSError):
        if "_vnni" in Path("/proc/cpuinfo").read_text():
            return False
    return platform.machine().lower() in ("x86_64", "amd64")


def _is_quantised(node: Node | None) -> bool:
    """Engines carry integers through whatever lies between a DequantizeLinear and the next product."""
    while node and node.op_type not in (*_PRODUCTS, "DequantizeLinear"):
        node = node.producer(0)
    if node is None or node.op_type in _PRODUCTS:
        return False
    source = node.producer(0)  # Rows of a stored table are weights, and are widened to floats.
    return node.stored_type(0) is None and not (source and source.op_type == "Gather" and source.stored_type(0))


def _meets_integers(node: Node) -> bool:
    return any(
        _meets_integers(user)
        if user.op_type in _MOVERS
        else user.op_type in _PRODUCTS and position == 1 and _is_quantised(user.producer(0))
        for user, position in node.consumers()
    )


def _may_saturate(node: Node) -> bool:
    if not lacks_vnni() or (node.op_type == "DequantizeLinear" and not _meets_integers(node)):
        return False
    weights = _FACTORS[node.op_type][-1][0]
    if node.dtype(weights) != "int8":
        return node.op_type == "ConvInteger" and node.dtype(0) == "int8"
    values = node.constant(weights)
    return values is None or values.max(initial=0) > _SAFE or values.min(initial=0) < -_SAFE


def _unsigned(node: Node) -> list[onnx.NodeProto] | None:
    if not all(node.dtype(factor) for factor, _ in _FACTORS[node.op_type]):
        return None
    new = Replacement(node)

    def shifted(value: str, by: int) -> str:
        wide = new.op("Add", new.cast(value, np.int32), np.int32(by))
        return new.cast(wide, np.uint8 if by > 0 else np.int8)

    inputs = [*node.proto.input, "", ""]
    for factor, zero in _FACTORS[node.op_type]:
        if not inputs[zero]:
            shape = new.op("Shape", inputs[1]) if node.op_type == "DequantizeLinear" else np.zeros(0, np.int64)
            value = onnx.numpy_helper.from_array(np.zeros(1, node.dtype(factor)))
            inputs[zero] = new.op("ConstantOfShape", shape, value=value)
        if node.dtype(factor) == "int8":
            inputs[factor], inputs[zero] = shifted(inputs[factor], 128), shifted(inputs[zero], 128)
    if signed := node.dtype(_RESULT_ZERO) == "int8":
        inputs[_RESULT_ZERO] = shifted(inputs[_RESULT_ZERO], 128)
    while not inputs[-1]:
        inputs.pop()
    (result,) = new.again(inputs)
    return new.giving(shifted(result, -128) if signed else result)


SATURATION = Defect(
    " ".join(_FACTORS),
    "on an x86 CPU without VNNI, sums of 8-bit products overflow 16 bits",
    when=_may_saturate,
    repair=_unsigned,
    devices=("cpu",),
)
