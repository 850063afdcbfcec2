"""Activation functions, and the Softmax family."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ultra_infer_reference.operators.arrays import Array, along_axis, as_double, is_float, positive_axis
from ultra_infer_reference.operators.registry import operator


def in_double(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Return an operator that computes the formula in float64, and rounds once to the type of its input."""

    @functools.wraps(formula)
    def compute(x: Array, **attributes: Any) -> Array:
        return np.asarray(formula(as_double(x), **attributes)).astype(x.dtype, copy=False)

    return compute


@operator("Relu")
def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, np.zeros((), x.dtype)))


@operator("LeakyRelu")
@in_double
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * x, x)


@operator("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, np.broadcast_to(slope, x.shape) * x, x)


@operator("PRelu")
def prelu_by_channel(x: Array, slope: Array) -> Array:
    """Before ONNX had broadcasting, a vector held one slope for each channel."""
    return prelu(x, along_axis(slope, 1, x.ndim) if slope.ndim == 1 and x.ndim > 1 else slope)


@operator("ThresholdedRelu")
@in_double
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x > alpha, x, 0)


@operator("Elu")
@in_double
def elu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@operator("Selu")
@in_double
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


@operator("Celu")
@in_double
def celu(x: Array, *, alpha: float) -> Any:
    return np.maximum(0, x) + np.minimum(0, alpha * np.expm1(x / alpha))


@operator("Sigmoid")
@in_double
def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


@operator("HardSigmoid")
@in_double
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
@in_double
def hard_swish(x: Array) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@operator("Swish")
@in_double
def swish(x: Array, *, alpha: float) -> Any:
    return x * sigmoid(alpha * x)


@operator("Softplus")
@in_double
def softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


@operator("Softsign")
@in_double
def softsign(x: Array) -> Any:
    return x / (1 + np.abs(x))


@operator("Mish")
@in_double
def mish(x: Array) -> Any:
    return x * np.tanh(softplus(x))


@operator("Erf")
@in_double
def erf(x: Array) -> Array:
    """NumPy has no error function, so Python's is applied to each element."""
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


@operator("Gelu")
@in_double
def gelu(x: Array, *, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(np.asarray(x / math.sqrt(2))))


@operator("Shrink")
@in_double
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@operator("Clip")
def clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    """Where the bounds cross, every element becomes the upper one. An absent bound is the type's finite limit."""
    limits = ml_dtypes.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    lower = _as_bound(limits.min if min is None else min, x)
    upper = _as_bound(limits.max if max is None else max, x)
    return np.asarray(np.minimum(np.maximum(x, lower), upper))


def _as_bound(bound: Array | float, x: Array) -> Array:
    return np.asarray(bound).astype(x.dtype).reshape(())


@operator("Softmax", since=13)
@in_double
def softmax(x: Array, *, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


@operator("LogSoftmax", since=13)
@in_double
def log_softmax(x: Array, *, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)


@operator("Hardmax", since=13)
def hardmax(x: Array, *, axis: int) -> Array:
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, np.argmax(x, axis, keepdims=True), 1, axis)
    return result


def _over_trailing_axes(along_one_axis: Callable[..., Array]) -> Callable[..., Array]:
    """Return the operator as it was before operator set 13, when it took all axes from `axis` on as one."""

    def compute(x: Array, *, axis: int) -> Array:
        axis = positive_axis(axis, x.ndim)
        matrix = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return along_one_axis(matrix, axis=1).reshape(x.shape)

    return compute


operator("Softmax")(_over_trailing_axes(softmax))
operator("LogSoftmax")(_over_trailing_axes(log_softmax))
operator("Hardmax")(_over_trailing_axes(hardmax))
