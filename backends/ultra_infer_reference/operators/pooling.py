"""The pooling operators. Their attributes for the window are those of `window_axes`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, along_axis, as_double, at_least_single, value_range
from ultra_infer_reference.operators.registry import operator
from ultra_infer_reference.operators.windows import WindowAxis, window_axes, window_elements


@operator("MaxPool")
def max_pool(x: Array, *, output_count: int, storage_order: int = 0, **window: Any) -> tuple[Array, ...]:
    axes = window_axes(x.shape[2:], **window)
    values = at_least_single(x)
    lowest, _ = value_range(values.dtype)
    maxima = functools.reduce(np.maximum, window_elements(values, axes, lowest))
    if output_count == 1:
        return (maxima.astype(x.dtype),)
    return maxima.astype(x.dtype), _indices_of_maxima(values, maxima, axes, storage_order)


def _indices_of_maxima(x: Array, maxima: Array, axes: Sequence[WindowAxis], storage_order: int) -> Array:
    """Return where each window first has its maximum, as an index into the whole flattened tensor.

    The storage order applies to the spatial axes only. Padding has the index -1, so it is never chosen.
    """
    spatial_size = math.prod(x.shape[2:])
    within_channel = np.arange(spatial_size).reshape(x.shape[2:], order="F" if storage_order else "C")
    channel_starts = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(axes)) * spatial_size
    all_indices = channel_starts + within_channel

    chosen = np.full(maxima.shape, -1, np.int64)
    for values, indices in zip(window_elements(x, axes), window_elements(all_indices, axes, -1), strict=True):
        is_maximum = (values == maxima) | np.isnan(values)
        chosen = np.where(is_maximum & (chosen < 0), indices, chosen)
    return chosen


@operator("AveragePool")
def average_pool(x: Array, *, count_include_pad: int = 0, **window: Any) -> Any:
    axes = window_axes(x.shape[2:], **window)
    result: Any = sum(window_elements(as_double(x), axes))
    is_dilated = any(axis.dilation > 1 for axis in axes)
    for index, axis in enumerate(axes):
        result = result / along_axis(_count_elements(axis, count_include_pad, is_dilated), 2 + index, x.ndim)
    return result.astype(x.dtype)


def _count_elements(axis: WindowAxis, count_include_pad: int, is_dilated: bool) -> Any:
    """Return how many elements each step averages.

    The specification does not say whether what overhangs the padding under `ceil_mode` counts as padding. It does in
    ONNX's test of a dilated window. In PyTorch, whose windows are never dilated, it does not.
    """
    positions = axis.positions()
    if count_include_pad and is_dilated:
        return np.full(axis.steps, axis.kernel)
    if count_include_pad:
        return (positions < axis.length + axis.pad_after).sum(1)
    return ((positions >= 0) & (positions < axis.length)).sum(1)


@operator("LpPool")
def lp_pool(x: Array, *, p: float, **window: Any) -> Any:
    axes = window_axes(x.shape[2:], **window)
    total: Any = sum(window_elements(np.abs(as_double(x)) ** p, axes))
    return (total ** (1 / p)).astype(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Any:
    return at_least_single(x).max(tuple(range(2, x.ndim)), keepdims=True, initial=-np.inf).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Any:
    return (as_double(x).sum(tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])).astype(x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float) -> Any:
    total = (np.abs(as_double(x)) ** p).sum(tuple(range(2, x.ndim)), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)
