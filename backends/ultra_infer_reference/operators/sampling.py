"""The operators that read a tensor at computed coordinates, for any number of spatial axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, along_axis, as_double, at_least_single, integers
from ultra_infer_reference.operators.registry import operator
from ultra_infer_reference.operators.resizing import cubic_weight, linear_weight
from ultra_infer_reference.operators.windows import window_axes


@operator("AffineGrid")
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Any:
    lengths = integers(size)[2:]
    if align_corners:
        centres = [np.linspace(-1, 1, length) for length in lengths]
    else:
        centres = [(2 * np.arange(length) + 1) / length - 1 for length in lengths]
    # A grid lists the last axis first.
    points = np.stack([*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(lengths)], -1)
    return np.einsum("nij,...j->n...i", as_double(theta), points).astype(theta.dtype)


@operator("GridSample")
def grid_sample(x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int) -> Array:
    batch, channels, *lengths = x.shape
    if len(grid) != batch or grid.shape[-1] != len(lengths):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    points = at_least_single(grid).reshape(batch, math.prod(grid.shape[1:-1]), len(lengths))
    coordinates = []
    for axis, length in enumerate(lengths):
        shifted = points[..., -1 - axis] + 1
        coordinates.append(shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2)
    # Operator set 16 says bilinear and bicubic.
    result = _sample(x, coordinates, mode.removeprefix("bi"), padding_mode, align_corners)
    return result.reshape(batch, channels, *grid.shape[1:-1]).astype(x.dtype)


@operator("DeformConv")
def deform_conv(
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Any:
    """Each group of offsets is treated as an image of its own, and is sampled once for each element of the kernel."""
    axes = window_axes(x.shape[2:], weights.shape[2:], **window)
    output_shape = [axis.steps for axis in axes]
    batch, places, kernel_size = len(x), math.prod(output_shape), math.prod(weights.shape[2:])
    images = x.reshape(batch * offset_group, x.shape[1] // offset_group, *x.shape[2:])
    shifts = as_double(offsets).reshape(len(images), kernel_size, len(axes), places)
    filters = as_double(weights).reshape(group, len(weights) // group, weights.shape[1], kernel_size)

    result = np.zeros((batch, group, len(weights) // group, places))
    for index, element in enumerate(np.ndindex(weights.shape[2:])):
        positions = [axis.positions()[:, offset] for axis, offset in zip(axes, element, strict=True)]
        regular = np.stack(np.meshgrid(*positions, indexing="ij")).reshape(len(axes), places)
        samples = _sample(images, list((regular + shifts[:, index]).swapaxes(0, 1)), "linear", "zeros", 0)
        if mask is not None:
            samples = samples * as_double(mask).reshape(len(images), kernel_size, 1, places)[:, index]
        result += np.ascontiguousarray(filters[..., index]) @ samples.reshape(batch, group, weights.shape[1], places)

    output = result.reshape(batch, len(weights), *output_shape)
    return (output if bias is None else output + along_axis(as_double(bias), 1, x.ndim)).astype(x.dtype)


def _sample(x: Array, coordinates: Sequence[Array], mode: str, padding_mode: str, align_corners: int) -> Array:
    """Return [batch, channels, points] from `x`, given [batch, points] coordinates in pixels for each spatial axis."""
    taps_by_axis = [
        _taps(as_double(along), length, mode, padding_mode, align_corners)
        for along, length in zip(coordinates, x.shape[2:], strict=True)
    ]
    channels_last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    images = np.arange(len(x))[:, None]
    result: Any = 0
    for taps in itertools.product(*taps_by_axis):
        indices, weights = zip(*taps, strict=True)
        weight = np.prod(weights, axis=0)
        values = channels_last[(images, *indices)]
        values[weight == 0] = 0  # An infinity without weight must not make the sum NaN.
        result = values if mode == "nearest" else result + as_double(values) * weight[..., None]
    return np.moveaxis(np.asarray(result), -1, 1)


def _taps(
    coordinates: Array, length: int, mode: str, padding_mode: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """Return the indices and the weights of the elements along one axis that make up each point."""
    if mode != "cubic":
        coordinates = _padded(coordinates, length, padding_mode, align_corners)

    below = np.floor(coordinates)
    if mode == "nearest":
        taps = [(np.rint(coordinates), np.ones_like(coordinates))]
    elif mode == "linear":
        taps = [(below + offset, linear_weight(np.abs(coordinates - below - offset))) for offset in range(2)]
    else:
        taps = [(below + offset, cubic_weight(np.abs(coordinates - below - offset))) for offset in range(-1, 3)]

    results = []
    for position, weight in taps:
        padded = _padded(position, length, padding_mode, align_corners)
        is_inside = (padded >= 0) & (padded < length)
        results.append((np.where(is_inside, padded, 0).astype(np.int64), np.where(is_inside, weight, 0)))
    return results


def _padded(coordinates: Array, length: int, padding_mode: str, align_corners: int) -> Array:
    """Return the coordinates moved into the axis. With padding by zeros, they stay where they are."""
    if padding_mode == "zeros":
        return coordinates
    if padding_mode == "reflection" and length > 1:
        border, span = (0, length - 1) if align_corners else (-0.5, length)
        coordinates = border + span - np.abs((coordinates - border) % (2 * span) - span)
    return np.asarray(np.clip(coordinates, 0, length - 1))
