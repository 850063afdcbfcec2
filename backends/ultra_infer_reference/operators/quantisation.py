"""The operators that quantise, and those that compute on quantised tensors.

Integers are multiplied in float64, where BLAS is fast and every sum is exact.
"""

from typing import Any

import ml_dtypes
import numpy as np

from ultra_infer_reference.operators.arrays import (
    Array,
    along_axis,
    as_double,
    at_least_single,
    dtype_of,
    is_float,
    positive_axis,
)
from ultra_infer_reference.operators.conversion import converted
from ultra_infer_reference.operators.convolution import conv
from ultra_infer_reference.operators.registry import operator


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Return a scale or a zero point, given per tensor, per axis or per block, so that it broadcasts to `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = positive_axis(axis, x.ndim)
    if block_size:
        # The last block may be short.
        return parameter.repeat(np.diff([*range(0, x.shape[axis], block_size), x.shape[axis]]), axis)
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"a scale or zero point of shape {list(parameter.shape)} does not fit axis {axis}")
    return along_axis(parameter, axis, x.ndim)


def _rounded_into(values: Array, zero_point: Array) -> Any:
    """Return the values rounded to even, shifted by the zero point, and saturated to its integer type."""
    limits = ml_dtypes.iinfo(zero_point.dtype)
    shifted = np.rint(as_double(values)) + as_double(zero_point)
    return np.clip(np.nan_to_num(shifted, nan=limits.min), limits.min, limits.max).astype(zero_point.dtype)


@operator("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    """The division is done in the scale's type unless `precision` names one, since that decides the ties."""
    if zero_point is None:
        zero_point = np.zeros((), dtype_of(output_dtype) if output_dtype else np.uint8)
    division_type = dtype_of(precision) if precision else scale.dtype
    if division_type.itemsize == 1:
        division_type = np.dtype(np.float32)  # A scale of eight bits is only an exponent.
    quotient = x.astype(division_type) / _spread(scale, x, axis, block_size).astype(division_type)
    zero_point = _spread(zero_point, x, axis, block_size)
    if not is_float(zero_point.dtype):
        return _rounded_into(quotient, zero_point)
    shifted = np.where(zero_point == 0, quotient, at_least_single(quotient) + at_least_single(zero_point))
    return converted(shifted, zero_point.dtype, saturate)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    values = x.astype(np.float32)
    if zero_point is not None:
        values -= _spread(zero_point.astype(np.float32), x, axis, block_size)
    values *= _spread(scale.astype(np.float32), x, axis, block_size)
    return values.astype(dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    """A tensor of zeros gets a scale of one, where the formula would divide zero by zero."""
    lowest, highest = x.min(initial=0), x.max(initial=0)
    scale = np.float32(1) if lowest == highest else (highest - lowest) / np.float32(255)
    zero_point = _rounded_into(np.asarray(-lowest / scale), np.zeros((), np.uint8))
    return _rounded_into(x / scale, zero_point), np.asarray(scale), zero_point


def _by_row(parameter: Array, matrix: Array) -> Array:
    """Return a parameter of a product's left operand, for which a vector holds one value for each row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 and matrix.ndim > 1 else parameter


def _by_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _as_int32(sums: Array) -> Array:
    return sums.astype(np.int64).astype(np.int32)  # An overflow wraps around.


@operator("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    left = as_double(a) - (0 if a_zero_point is None else as_double(_by_row(a_zero_point, a)))
    right = as_double(b) - (0 if b_zero_point is None else as_double(_by_column(b_zero_point)))
    return _as_int32(left @ right)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Any:
    left = as_double(a) - as_double(_by_row(a_zero_point, a))
    right = as_double(b) - as_double(_by_column(b_zero_point))
    scales = _by_row(a_scale, a), _by_column(b_scale), _by_row(y_scale, a)
    return _requantised(left @ right, *scales, _by_row(y_zero_point, a))


@operator("ConvInteger")
def conv_integer(
    x: Array, weights: Array, x_zero_point: Array | None = None, w_zero_point: Array | None = None, **attributes: Any
) -> Array:
    image = as_double(x) - (0 if x_zero_point is None else x_zero_point.item())
    filters = as_double(weights) - (0 if w_zero_point is None else _spread(w_zero_point, weights, 0))
    return _as_int32(conv(image, filters, **attributes))


@operator("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    weights: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Any:
    sums = conv_integer(x, weights, x_zero_point, w_zero_point, **attributes)
    if bias is not None:
        sums += along_axis(bias, 1, sums.ndim)
    scales = x_scale.reshape(()), _spread(w_scale, sums, 1), y_scale.reshape(())
    return _requantised(sums, *scales, y_zero_point.reshape(()))


def _requantised(sums: Array, left_scale: Array, right_scale: Array, scale: Array, zero_point: Array) -> Any:
    """Return the sums of a product in the output's quantisation. The factor is a float32, as the scales are."""
    factor = at_least_single(left_scale) * at_least_single(right_scale) / at_least_single(scale)
    values = sums.astype(np.float32) * factor
    if is_float(zero_point.dtype):
        return converted(values + at_least_single(zero_point), zero_point.dtype)
    return _rounded_into(values, zero_point)
