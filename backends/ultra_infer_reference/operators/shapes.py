"""The operators that reshape, cut, join and pad tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, Integers, integers, positive_axis
from ultra_infer_reference.operators.registry import operator


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape")
def reshape(x: Array, shape: Integers, *, allowzero: int = 0) -> Array:
    lengths = integers(shape)
    if min(lengths, default=0) < -1:
        raise ValueError(f"{lengths} is not a shape")
    if not allowzero:
        lengths = [x.shape[axis] if length == 0 else length for axis, length in enumerate(lengths)]
    return x.reshape(lengths)


@operator("Flatten")
def flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Array, axes: Integers | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(integers(axes)))


@operator("Unsqueeze")
def unsqueeze(x: Array, axes: Integers) -> Array:
    return np.expand_dims(x, integers(axes))


@operator("Transpose")
def transpose(x: Array, *, perm: Sequence[int] = ()) -> Array:
    return x.transpose(perm or None)


@operator("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


@operator("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"there are {repeats.size} repeats for a tensor of rank {x.ndim}")
    return np.tile(x, integers(repeats))


@operator("Concat")
def concat(*tensors: Array, axis: int = 1) -> Array:
    return np.concatenate(tensors, axis)


@operator("Split")
def split(
    x: Array, split: Integers | None = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Array, ...]:
    """Without `split` the parts are equal, except that with `num_outputs` the last may be smaller."""
    length = x.shape[axis]
    if split is not None and len(split):
        lengths = integers(split)
    elif num_outputs:
        part = -(-length // num_outputs)
        lengths = [min(part, max(0, length - index * part)) for index in range(num_outputs)]
    else:
        lengths = [length // output_count] * output_count
    return tuple(split_into(x, lengths, axis))


def split_into(x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
    """Return the parts of these lengths, and raise unless they make up the whole axis."""
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ValueError(f"an axis of {x.shape[axis]} elements cannot be split into {list(lengths)}")
    return np.split(x, list(itertools.accumulate(lengths)), axis)[:-1]


@operator("Slice")
def slice_(
    x: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    count = len(integers(starts))
    sliced_axes = range(count) if axes is None else integers(axes)
    strides = [1] * count if steps is None else integers(steps)
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(sliced_axes, integers(starts), integers(ends), strides, strict=True):
        # ONNX clamps as Python does, except that a start before the axis is its first element going backwards too.
        slices[positive_axis(axis, x.ndim)] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(slices)]


@operator("Pad", since=2)
def pad(x: Array, pads: Integers, value: Array | float | None = None, axes: Array | None = None, *, mode: str) -> Array:
    """Negative pads remove elements. They do so first, so what is removed is not reflected or wrapped."""
    padded_axes = range(x.ndim) if axes is None else [positive_axis(axis, x.ndim) for axis in integers(axes)]
    amounts = integers(pads)
    if len(amounts) != 2 * len(padded_axes):
        raise ValueError(f"there are {len(amounts)} pads for {len(padded_axes)} axes")
    for axis, before, after in zip(padded_axes, amounts, amounts[len(padded_axes) :], strict=False):
        if before or after:
            x = _pad_axis(x, axis, before, after, mode, value)
    return x


def _pad_axis(x: Array, axis: int, before: int, after: int, mode: Any, value: Array | float | None) -> Array:
    length = x.shape[axis]
    if before + length + after < 0:
        raise ValueError(f"pads of {before} and {after} remove more than the {length} elements of axis {axis}")
    kept = np.arange(max(-before, 0), length - max(-after, 0))
    if mode != "constant":
        sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        return x.take(sources, axis)

    if value is None or np.size(value) == 0:
        value = np.array("" if x.dtype.kind in "OU" else 0)
    shape = (*x.shape[:axis], before + length + after, *x.shape[axis + 1 :])
    result = np.full(shape, np.reshape(value, ()).astype(x.dtype), x.dtype)
    result[(slice(None),) * axis + (kept + before,)] = x.take(kept, axis)
    return result
