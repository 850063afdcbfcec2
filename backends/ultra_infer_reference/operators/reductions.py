"""The operators that reduce, accumulate or rank along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ultra_infer_reference.operators.arrays import (
    Array,
    Integers,
    as_double,
    at_least_single,
    integers,
    is_float,
    positive_axis,
    value_range,
)
from ultra_infer_reference.operators.registry import operator

Reduction: TypeAlias = Callable[[Array, tuple[int, ...]], Any]
"""A function that reduces these axes of a tensor, and keeps them with a length of one."""


def _sum(x: Array, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total, count = _sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return total / count
    return (total - np.fmod(total, count)) // count  # An integer mean is rounded towards zero.


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Any:
    largest = as_double(x).max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    return np.log(_sum(np.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(as_double(x)), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(as_double(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True, initial=value_range(x.dtype)[0]),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=value_range(x.dtype)[1]),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def _reduce(
    reduction: Reduction, x: Array, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Array:
    """Reducing no axes still applies the operator's other steps, such as the absolute value of ReduceL1."""
    reduced = tuple({positive_axis(axis, x.ndim) for axis in integers(() if axes is None else axes)})
    if not reduced and not noop_with_empty_axes:
        reduced = tuple(range(x.ndim))
    result = np.asarray(reduction(_widened(x), reduced)).astype(x.dtype)
    return result if keepdims else result.squeeze(reduced)


def _widened(x: Array) -> Array:
    return as_double(x) if is_float(x.dtype) else x


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(functools.partial(_reduce, _reduction))


def _find_extreme(
    find_first: Callable[..., Any], x: Array, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Any:
    values = at_least_single(x)
    if select_last_index:
        indices = x.shape[axis] - 1 - find_first(np.flip(values, axis), axis, keepdims=bool(keepdims))
    else:
        indices = find_first(values, axis, keepdims=bool(keepdims))
    return indices.astype(np.int64)


operator("ArgMax")(functools.partial(_find_extreme, np.argmax))
operator("ArgMin")(functools.partial(_find_extreme, np.argmin))


def _accumulate(function: np.ufunc, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    values = np.moveaxis(_widened(x), axis.item(), 0)
    if reverse:
        values = values[::-1]
    if exclusive:
        values = np.concatenate([np.full_like(values[:1], function.identity), values[:-1]])
    result = function.accumulate(values, 0).astype(x.dtype)
    return np.moveaxis(result[::-1] if reverse else result, 0, axis.item())


operator("CumSum")(functools.partial(_accumulate, np.add))
operator("CumProd")(functools.partial(_accumulate, np.multiply))


@operator("TopK")
def top_k(x: Array, k: Array | int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Of equal values, the one with the lower index comes first. NaN counts as the largest value."""
    (count,) = integers(np.asarray(k))
    length = x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"k is {count}, but the axis has {length} elements")
    values = at_least_single(x)
    if largest:
        # Negating would overflow integers, so the reversed axis is sorted, and read from its end.
        order = length - 1 - np.flip(np.argsort(np.flip(values, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(values, axis, kind="stable")
    indices = order.take(np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices
