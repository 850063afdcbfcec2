"""This module finds where a call does something whose result the ONNX specification leaves open.

The generator cannot rule these out, since they depend on the values that the graph computes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ultra_infer.conformance.random_graphs.case import names_read
from ultra_infer.conformance.random_graphs.rounding import MOVES
from ultra_infer.conformance.random_graphs.tracing import Tensors
from ultra_infer.ir.tensor import Array

_COMPARISONS = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN", "IsInf"}
_DEFINED_FOR_NAN = MOVES | _COMPARISONS | {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Reciprocal", "Cast"}
"""IEEE 754 says what these do with NaN. For the others, such as Relu, Max and ArgMax, engines differ."""
_DEFINED_FOR_INFINITY = _DEFINED_FOR_NAN | {
    *("Relu", "Min", "Max", "Sign", "Floor", "Ceil", "Round", "Exp", "Log", "Tanh", "Sigmoid", "Erf", "Atan", "Sum"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "ArgMax", "ArgMin", "TopK", "CastLike"),
    *("MaxPool", "GlobalMaxPool", "QuantizeLinear"),
}
"""In the others, it depends on the algorithm whether an infinity meets a zero or another infinity."""

_LARGEST_TO_SQUARE = 1e18
"""Above this, a sum of squares inside a float32 kernel may be such an infinity."""

_EXACT_RESULTS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "MatMul": lambda a, b: np.abs(a) @ np.abs(b),
    "ReduceSum": lambda x, *_: np.abs(x).sum(),
    "ReduceL1": lambda x, *_: np.abs(x).sum(),
    "CumSum": lambda x, *_: np.abs(x).sum(),
    "ReduceSumSquare": lambda x, *_: np.square(x).sum(),
    "ReduceProd": lambda x, *_: np.maximum(np.abs(x), 1).prod(),
    "CumProd": lambda x, *_: np.maximum(np.abs(x), 1).prod(),
    "Einsum": lambda *terms: np.prod([np.abs(term).sum() for term in terms]),
}
"""For integer arithmetic, a function that gives the result without overflow, or else a bound on it."""


def find_undefined(nodes: Sequence[onnx.NodeProto], tensors: Tensors, precision: str | None) -> str:
    """Return a phrase about the first node whose result is undefined in this call, or "" if there is none."""
    read = {name for node in nodes for name in names_read(node)}
    for node in nodes:
        inputs = [tensors[name] for name in names_read(node) if name in tensors]
        result = tensors.get(node.output[0])
        if result is None or not inputs:
            continue
        with np.errstate(all="ignore"):
            reason = (
                _non_finite_input(node, inputs)
                or _cast_out_of_range(node, inputs[0], result)
                or _integer_overflow(node, inputs, result)
                or _product_overflow(node, inputs[0])
                or _zero_over_zero(node, inputs[0])
                or _norm_underflow(node, inputs[0])
                or _beyond_precision([*inputs, result], precision)
            )
            if not reason and node.output[0] in read:
                reason = _float_overflow(inputs, result) or _exponential_underflow(node, inputs[0], result)
        if reason:
            return f"{reason} in {node.op_type}"
    return ""


def _non_finite_input(node: onnx.NodeProto, inputs: Sequence[Array]) -> str:
    floats = [array for array in inputs if array.dtype.kind == "f"]
    if node.op_type not in _DEFINED_FOR_NAN and any(np.isnan(array).any() for array in floats):
        return "NaN"
    if node.op_type in _DEFINED_FOR_INFINITY:
        return ""
    if any(np.isinf(array).any() for array in floats):
        return "" if _is_masked_softmax(node, inputs[0]) else "an infinity"
    if any(np.any(np.abs(array.astype(np.float64)) > _LARGEST_TO_SQUARE) for array in floats):
        return "a value whose square overflows"
    return ""


def _is_masked_softmax(node: onnx.NodeProto, scores: Array) -> bool:
    """Return whether the node is a Softmax over the last axis, in which minus infinity hides only part of each row."""
    is_over_last_axis = any(each.name == "axis" and each.i in (-1, scores.ndim - 1) for each in node.attribute)
    return node.op_type == "Softmax" and is_over_last_axis and bool(np.isfinite(scores.max(-1)).all())


def _cast_out_of_range(node: onnx.NodeProto, source: Array, result: Array) -> str:
    if node.op_type not in ("Cast", "CastLike") or source.dtype.kind != "f" or result.dtype.kind not in "iu":
        return ""
    return "" if _fits(source.astype(np.longdouble), result.dtype) else "a value out of range"


def _integer_overflow(node: onnx.NodeProto, inputs: Sequence[Array], result: Array) -> str:
    if result.dtype.kind not in "iu":
        return ""
    wide = [array.astype(np.longdouble) for array in inputs]
    if node.op_type in _EXACT_RESULTS:
        exact = _EXACT_RESULTS[node.op_type](*wide)
    elif node.op_type in ("If", "Loop") or _combines_updates(node):
        exact = max(np.abs(array).max(initial=0) for array in wide) ** 4  # They multiply at most a few times.
    else:
        return ""
    return "" if _fits(exact, result.dtype) else "an integer overflow"


def _combines_updates(node: onnx.NodeProto) -> bool:
    return any(each.name == "reduction" and each.s in (b"add", b"mul") for each in node.attribute)


def _product_overflow(node: onnx.NodeProto, x: Array) -> str:
    """It depends on the order of the factors whether a partial product becomes infinite before it meets a small one."""
    if node.op_type != "ReduceProd" or x.dtype.kind != "f" or not (np.abs(x) < 1).any():
        return ""
    largest_partial_product = np.maximum(np.abs(x.astype(np.float64)), 1).prod()
    return "a partial product that overflows" if largest_partial_product > np.finfo(np.float32).max else ""


def _zero_over_zero(node: onnx.NodeProto, x: Array) -> str:
    """The scale of a tensor of zeros is zero, and the specification then divides by it."""
    return "a scale of zero" if node.op_type == "DynamicQuantizeLinear" and not x.any() else ""


def _norm_underflow(node: onnx.NodeProto, x: Array) -> str:
    if node.op_type not in ("LpNormalization", "ReduceL2"):
        return ""
    is_tiny = (x != 0) & (np.abs(x.astype(np.float64)) < 1 / _LARGEST_TO_SQUARE)
    return "a value whose square underflows" if is_tiny.any() else ""


def _beyond_precision(arrays: Sequence[Array], precision: str | None) -> str:
    if precision != "fp16":
        return ""
    floats = [array for array in arrays if array.dtype.kind == "f"]
    overflows = any(np.any(np.isfinite(array) & np.isinf(array.astype(np.float16))) for array in floats)
    return "a value too large for fp16" if overflows else ""


def _float_overflow(inputs: Sequence[Array], result: Array) -> str:
    """An engine may keep a tensor between two nodes in a wider type, or never form it, and so not overflow."""
    if result.dtype.kind != "f" or not np.isinf(result).any():
        return ""
    return "an overflow" if all(np.isfinite(array).all() for array in inputs) else ""


def _exponential_underflow(node: onnx.NodeProto, x: Array, result: Array) -> str:
    """An engine that fuses a spelt-out Softmax subtracts the maximum first, and so never divides zero by zero."""
    if node.op_type != "Exp":
        return ""
    has_underflowed = np.isfinite(x) & (result < np.finfo(np.float32).tiny)
    return "an underflow" if has_underflowed.any() else ""


def _fits(values: Array, dtype: np.dtype[Any]) -> bool:
    limits = np.iinfo(dtype)
    return bool(np.all((values >= limits.min) & (values <= limits.max)))
