"""Resize and Upsample. A tensor is resized one axis at a time, since every mode is separable."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import (
    Array,
    along_axis,
    as_double,
    integers,
    is_float,
    positive_axis,
    value_range,
)
from ultra_infer_reference.operators.registry import operator

_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _ResizedAxis:
    """How one axis changes."""

    length: int
    new_length: int
    scale: Fraction | np.float32
    """A scale that follows from the sizes is exact, so that a coordinate halfway between two elements is a true tie."""
    start: float
    end: float

    def unscaled(self, positions: Array) -> Any:
        """Return the positions divided by the scale, in the scale's own precision."""
        if isinstance(self.scale, Fraction):
            return positions * self.scale.denominator / self.scale.numerator
        return as_double(positions.astype(np.float32) / self.scale)

    def coordinates(self, transformation: str) -> Any:
        """Return the coordinate in the input of each element of the output."""
        positions = np.arange(self.new_length, dtype=np.float64)
        last = self.length - 1
        match transformation:
            case "pytorch_half_pixel" | "align_corners" if self.new_length == 1:
                return np.zeros(1)
            case "tf_crop_and_resize" if self.new_length == 1:
                return np.array([(self.start + self.end) * last / 2])
            case "half_pixel" | "pytorch_half_pixel":
                return self.unscaled(positions + 0.5) - 0.5
            case "half_pixel_symmetric":
                return self.unscaled(positions + 0.5 - self.new_length / 2) + last / 2
            case "tf_half_pixel_for_nn":
                return self.unscaled(positions + 0.5)
            case "asymmetric":
                return self.unscaled(positions)
            case "align_corners":
                return positions * last / (self.new_length - 1)
            case "tf_crop_and_resize":
                exact = self.start * last + positions * (self.end - self.start) * last / (self.new_length - 1)
                return as_double(exact.astype(np.float32))  # The region is no more precise than this.
        raise ValueError(f"{transformation!r} is not a coordinate_transformation_mode")


def linear_weight(distance: Array) -> Any:
    """Return the weight of an element at this distance from the point that is interpolated."""
    return np.maximum(1 - distance, 0)


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """Return the weight of an element at this distance, by Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def as_type_of(values: Array, x: Array) -> Array:
    """Return interpolated values in the input's type. Integers are rounded and saturated."""
    if values.dtype == x.dtype or is_float(x.dtype):
        return values.astype(x.dtype, copy=False)
    return np.asarray(np.clip(np.rint(values), *value_range(x.dtype))).astype(x.dtype)


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    indices = [positive_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    lengths = [x.shape[index] for index in indices]
    changes = _plan(lengths, roi if is_cropping else None, scales, sizes, keep_aspect_ratio_policy)
    radius, weight = (2, functools.partial(cubic_weight, a=cubic_coeff_a)) if mode == "cubic" else (1, linear_weight)

    result = x
    is_outside = np.zeros((), bool)
    for index, axis in zip(indices, changes, strict=True):
        if axis.scale == 1 and (axis.start, axis.end) == (0, 1):
            continue
        coordinates = axis.coordinates(coordinate_transformation_mode)
        if mode == "nearest" or axis.new_length == 0:
            nearest = np.clip(_ROUNDINGS[nearest_mode](coordinates), 0, axis.length - 1)
            result = result.take(nearest.astype(np.int64), index)
        else:
            stretch = max(1.0, 1 / float(axis.scale)) if antialias else 1.0
            result = _interpolated(result, index, coordinates, weight, radius, stretch, exclude_outside)
        if is_cropping:
            is_outside = is_outside | along_axis((coordinates < 0) | (coordinates > axis.length - 1), index, x.ndim)

    result = as_type_of(result, x)
    return np.where(is_outside, np.array(extrapolation_value).astype(x.dtype), result) if is_cropping else result


def _plan(
    lengths: Sequence[int], roi: Array | None, scales: Array | None, sizes: Array | None, policy: str
) -> list[_ResizedAxis]:
    """Return how each resized axis changes. As in ONNX's shape inference, the region does not affect its length."""
    factors: Sequence[Fraction | np.float32]
    if sizes is not None and sizes.size:
        new_lengths = integers(sizes)
        factors = [
            Fraction(new, old) if old else Fraction(1 + new) for new, old in zip(new_lengths, lengths, strict=True)
        ]
        if policy != "stretch":
            common = min(factors) if policy == "not_larger" else max(factors)
            factors = [common] * len(lengths)
            new_lengths = [math.floor(common * length + Fraction(1, 2)) for length in lengths]
    elif scales is not None and scales.size:
        factors = list(scales.astype(np.float32))
        new_lengths = integers(np.floor(np.array(lengths, np.float32) * scales.astype(np.float32)))
    else:
        raise ValueError("either scales or sizes must be given")
    if min(new_lengths) < 0:
        raise ValueError("a scale or a size is negative")

    region = (
        [[0.0] * len(lengths), [1.0] * len(lengths)] if roi is None or not roi.size else roi.reshape(2, -1).tolist()
    )
    return [_ResizedAxis(*fields) for fields in zip(lengths, new_lengths, factors, *region, strict=True)]


def _interpolated(
    x: Array,
    axis: int,
    coordinates: Array,
    weight: Callable[[Array], Array],
    radius: int,
    stretch: float,
    exclude_outside: int,
) -> Array:
    """Return `x` sampled along one axis. Antialiasing stretches the filter, which then covers more elements."""
    reach = math.ceil(radius * stretch)
    neighbours = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, 1 + reach)[:, None]
    weights = weight(np.abs(neighbours - coordinates) / stretch)
    if exclude_outside:
        weights = weights * ((neighbours >= 0) & (neighbours < x.shape[axis]))
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)

    result: Any = 0
    for indices, shares in zip(np.clip(neighbours, 0, x.shape[axis] - 1), weights, strict=True):
        factor = along_axis(shares, axis, x.ndim)
        # An infinity without weight must not make the sum NaN.
        result = result + np.where(factor == 0, 0, as_double(x.take(indices, axis))) * factor
    return np.asarray(result)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def resize_by_scales(x: Array, scales: Array | Sequence[float], *, mode: str) -> Array:
    """These versions name no rounding. ONNX's tests of them round down to enlarge, and up to shrink."""
    if len(scales) != x.ndim:
        raise ValueError(f"there are {len(scales)} scales for a tensor of rank {x.ndim}")
    result = x if mode == "nearest" else as_double(x)
    for axis, scale in enumerate(scales):
        result = resize(
            result,
            scales=np.array([scale]),
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return as_type_of(result, x)
