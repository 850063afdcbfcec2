"""These rules cover the operators that ONNX Runtime computes in doubles, which hold only 53 bits of an int64."""

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.tracing import is_size, stored, upstream

_HALF = 2**32
"""An int64 is split into a multiple of this and a remainder. Doubles add two million of either part exactly."""

_EXPONENT_BITS = 6
"""With an exponent of more bits, a power overflows unless its base is 0, 1 or -1, and doubles get those right."""
_MULTIPLIED_EXPONENTS = (2, 3)
"""For a single exponent that is one of these, the engine multiplies integers."""


def _may_sum_large_integers(node: Node) -> bool:
    if node.dtype() != "int64" or is_size(node, 0):
        return False
    first, _ = upstream(node, 0, ("Cast",))
    return first.dtype() not in ("bool", "int8", "uint8", "int16", "uint16")


def _summing_in_halves(node: Node) -> list[onnx.NodeProto]:
    """Return the reduction as one sum of the upper halves of its terms, and another of the lower halves."""
    new = Replacement(node)
    terms = node.proto.input[0]
    if node.op_type == "ReduceL1":
        terms = new.op("Abs", terms)
    elif node.op_type == "ReduceSumSquare":
        terms = new.op("Mul", terms, terms)

    upper = new.op("Div", terms, _HALF)
    lower = new.op("Sub", terms, new.op("Mul", upper, _HALF))
    total = new.op("Add", new.op("Mul", _write_sum(new, node, upper), _HALF), _write_sum(new, node, lower))
    if node.op_type == "ReduceMean":
        count = new.op("Div", new.op("Size", terms), _at_least_one(new, new.op("Size", total)))
        total = new.op("Div", total, _at_least_one(new, count))
    return new.giving(total)


def _write_sum(new: Replacement, node: Node, terms: str) -> str:
    """Write a ReduceSum over the node's axes. It took its axes as an input earlier than the other reductions did."""
    attributes = {name: node.attribute(name) for name in ("keepdims", "noop_with_empty_axes")}
    axes = node.input(1) or node.attribute("axes")
    if node.opset < 13:
        return new.op("ReduceSum", terms, axes=axes, **attributes)
    return new.op("ReduceSum", terms, *([axes] if axes else []), **attributes)


def _at_least_one(new: Replacement, count: str) -> str:
    return new.op("Add", count, new.cast(new.op("Equal", count, 0), np.int64))


def _may_give_a_large_power(node: Node) -> bool:
    if node.dtype() != "int64" or "int" not in (node.dtype(1) or ""):
        return False
    exponent = stored(node, 1)
    return exponent is None or exponent.size != 1 or exponent.item() not in _MULTIPLIED_EXPONENTS


def _power_by_squaring(node: Node) -> list[onnx.NodeProto]:
    """Return the power as a product of squares, one for each bit of the exponent."""
    new = Replacement(node)
    exponent = new.cast(node.input(1), np.int64)
    square, remaining_bits, power = node.proto.input[0], exponent, new.op("Identity", 1)
    for _ in range(_EXPONENT_BITS):
        is_set = new.op("Equal", new.op("Mod", remaining_bits, 2), 1)
        power = new.op("Mul", power, new.op("Where", is_set, square, 1))
        square = new.op("Mul", square, square)
        remaining_bits = new.op("Div", remaining_bits, 2)
    is_covered = new.op("And", new.op("Greater", exponent, -1), new.op("Equal", remaining_bits, 0))
    return new.giving(new.op("Where", is_covered, power, new.again(list(node.proto.input))[0]))


DEFECTS = (
    ui.Defect(
        "ReduceL1 ReduceMean ReduceSum ReduceSumSquare",
        "it adds int64 as doubles",
        when=_may_sum_large_integers,
        repair=_summing_in_halves,
        devices=("cpu",),
    ),
    ui.Defect(
        "Pow",
        "it raises int64 to a power as doubles",
        when=_may_give_a_large_power,
        repair=_power_by_squaring,
    ),
)
