"""The operators that gather and scatter by index. An index that is out of range raises."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, along_axis, as_double, is_float, positive_axis
from ultra_infer_reference.operators.registry import operator

_SCATTER_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _checked(indices: Array, length: int) -> Array:
    """Return the indices counted from the front. NumPy does not check those that select nothing."""
    is_outside = (indices < -length) | (indices >= length)
    if is_outside.any():
        raise IndexError(f"index {indices[is_outside].flat[0]} is out of range for an axis of {length} elements")
    return np.where(indices < 0, indices + length, indices).astype(np.int64)


def _flat_indices(coordinates: Sequence[Array], lengths: Sequence[int], shape: Sequence[int]) -> Array:
    """Return, in an array of this shape, the row-major position of each tuple of coordinates."""
    flat = np.zeros(shape, np.int64)
    for coordinate, length in zip(coordinates, lengths, strict=True):
        flat = flat * length + _checked(coordinate, length)
    return np.asarray(flat)


def _element_positions(x: Array, indices: Array, axis: int) -> Array:
    """Return the flat positions in `x` that GatherElements and ScatterElements address."""
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return _flat_indices(coordinates, x.shape, indices.shape) if indices.size else indices.astype(np.int64)


def _slices_and_positions(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, Array]:
    """Return `x` as a list of the slices that GatherND and ScatterND address, and the position of each tuple in it."""
    depth = batch_dims + indices.shape[-1]
    if depth > x.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    slices = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    batch_coordinates = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    coordinates = [*batch_coordinates, *(indices[..., axis] for axis in range(indices.shape[-1]))]
    return slices, _flat_indices(coordinates, x.shape[:depth], indices.shape[:-1])


@operator("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Any:
    return x.take(_checked(indices, x.shape[axis]), axis)


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Any:
    return x.take(_element_positions(x, indices, axis))


@operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    slices, positions = _slices_and_positions(x, indices, batch_dims)
    return slices[positions]


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none") -> Any:
    return _scattered(x.ravel(), _element_positions(x, indices, axis), updates, reduction).reshape(x.shape)


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Any:
    slices, positions = _slices_and_positions(x, indices)
    return _scattered(slices, positions, updates, reduction).reshape(x.shape)


def _scattered(slices: Array, positions: Array, updates: Array, reduction: str) -> Any:
    """Return a copy of the slices with the updates applied. Without a reduction, the last for a position stays."""
    if updates.shape != positions.shape + slices.shape[1:]:
        raise ValueError(f"the updates must have the shape {[*positions.shape, *slices.shape[1:]]}")
    updates = updates.reshape(positions.size, *slices.shape[1:])
    positions = positions.ravel()
    if reduction == "mean":
        return _scattered_mean(slices, positions, updates)
    result = slices.astype(np.result_type(slices, updates))  # Strings may need more room.
    if reduction == "none":
        result[positions] = updates
    else:
        _SCATTER_REDUCTIONS[reduction].at(result, positions, updates)
    return result


def _scattered_mean(slices: Array, positions: Array, updates: Array) -> Any:
    """The original value takes part in the mean. Integers are added as Python's, and rounded down."""
    counts = along_axis(1 + np.bincount(positions, minlength=len(slices)), 0, slices.ndim)
    if is_float(slices.dtype):
        shares = _scattered(as_double(slices) / counts, positions, as_double(updates) / counts[positions], "add")
        return shares.astype(slices.dtype)
    totals = _scattered(slices.astype(object), positions, updates.astype(object), "add")
    return (totals // counts.astype(object)).astype(slices.dtype)


@operator("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Any:
    """Indices and depth are first made integers. An index that is out of range marks nothing."""
    classes, rank = int(depth.item()), indices.ndim + 1
    axis = positive_axis(axis, rank)
    wanted = np.expand_dims(indices.astype(np.int64), axis)
    is_hot = np.where(wanted < 0, wanted + classes, wanted) == along_axis(np.arange(classes), axis, rank)
    return values.take(is_hot.astype(np.intp))


@operator("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(x.astype(bool)).T.astype(np.int64)


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """Elements past the end of the condition are dropped."""
    length = x.size if axis is None else x.shape[axis]
    return x.take(np.flatnonzero(condition[:length]), axis)


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    if lengths.shape != (batch,) or np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {steps}")
    times = along_axis(np.arange(steps), time_axis, x.ndim)
    ends = along_axis(lengths, batch_axis, x.ndim)
    return np.take_along_axis(x, np.where(times < ends, ends - 1 - times, times), time_axis)


@operator("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    rows, columns = x.shape[-2:]
    diagonals = np.arange(columns) - np.arange(rows)[:, None]
    offset = 0 if k is None else k.item()
    is_kept = diagonals >= offset if upper else diagonals <= offset
    return np.where(is_kept, x, np.array("" if x.dtype.kind in "OU" else 0).astype(x.dtype))
