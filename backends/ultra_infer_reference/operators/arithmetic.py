"""Element-wise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, at_least_single, is_float
from ultra_infer_reference.operators.registry import operator

_UNARY: dict[str, Callable[[Array], Any]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}


def _divide(a: Array, b: Array) -> Any:
    """Integers are rounded towards zero."""
    if is_float(a.dtype):
        return a / b
    _refuse_zero_divisor(a, b)
    return (a - np.fmod(a, b)) // b


def _refuse_zero_divisor(a: Array, b: Array) -> None:
    if a.size and not b.all():
        raise ZeroDivisionError("an integer is divided by zero")


def _power(base: Array, exponent: Array) -> Any:
    """The result has the type of the base, so an integer's fractional power is rounded towards zero."""
    if is_float(base.dtype) or is_float(exponent.dtype):
        return np.power(as_double(base), as_double(exponent)).astype(base.dtype)
    # To a negative power, only 1 and -1 do not vanish, and for them only its parity matters.
    powers = np.power(base.astype(np.int64), np.where(exponent < 0, exponent % 2, exponent).astype(np.int64))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers).astype(base.dtype)


_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": _power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def _unary(function: Callable[[Array], Any], x: Array) -> Any:
    return function(at_least_single(x)).astype(x.dtype, copy=False)


def _binary(
    function: Callable[[Array, Array], Any], a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None
) -> Any:
    """Before operator set 7, `axis` said at which axis of the first input the second one starts."""
    if broadcast and axis is not None:
        b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
    return function(a, b)


for _name, _unary_function in _UNARY.items():
    operator(_name)(functools.partial(_unary, _unary_function))
for _name, _binary_function in _BINARY.items():
    operator(_name)(functools.partial(_binary, _binary_function))


@operator("Mod")
def mod(a: Array, b: Array, *, fmod: int) -> Any:
    if not is_float(a.dtype):
        _refuse_zero_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@operator("Max")
def maximum(*tensors: Array) -> Array:
    return functools.reduce(np.maximum, tensors)


@operator("Min")
def minimum(*tensors: Array) -> Array:
    return functools.reduce(np.minimum, tensors)


@operator("Sum")
def sum_(*tensors: Array) -> Array:
    return functools.reduce(np.add, map(at_least_single, tensors)).astype(tensors[0].dtype, copy=False)


@operator("Mean")
def mean(*tensors: Array) -> Array:
    return (functools.reduce(np.add, map(as_double, tensors)) / len(tensors)).astype(tensors[0].dtype)


@operator("Where")
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@operator("IsNaN")
def is_nan(x: Array) -> Any:
    return np.isnan(x)


@operator("IsInf")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Any:
    values = at_least_single(x)
    return ((values == -np.inf) & bool(detect_negative)) | ((values == np.inf) & bool(detect_positive))
