"""GridSample, for any number of spatial axes."""

import itertools
import math
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, at_least_single
from ultra_infer_reference.operators.registry import operator
from ultra_infer_reference.operators.resizing import cubic_weight, linear_weight


@operator("GridSample")
def grid_sample(x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int) -> Any:
    batch, channels, *lengths = x.shape
    if len(grid) != batch or grid.shape[-1] != len(lengths):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    mode = mode.removeprefix("bi")  # Operator set 16 says bilinear and bicubic.
    points = at_least_single(grid).reshape(batch, math.prod(grid.shape[1:-1]), len(lengths))
    # The grid lists the last axis first.
    taps_by_axis = [
        _taps(points[..., -1 - axis], length, mode, padding_mode, align_corners) for axis, length in enumerate(lengths)
    ]

    channels_last = np.moveaxis(x, 1, -1)
    images = np.arange(batch)[:, None]
    result: Any = 0
    for taps in itertools.product(*taps_by_axis):
        indices, weights = zip(*taps, strict=True)
        weight = np.prod(weights, axis=0)[..., None]
        # An infinity without weight must not make the sum NaN.
        values = np.where(weight == 0, np.zeros((), x.dtype), channels_last[(images, *indices)])
        result = values if mode == "nearest" else result + as_double(values) * weight
    return np.moveaxis(result, -1, 1).reshape(batch, channels, *grid.shape[1:-1]).astype(x.dtype)


def _taps(
    normalised: Array, length: int, mode: str, padding_mode: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """Return the indices and the weights of the elements along one axis that make up each point."""
    if align_corners:
        coordinates = as_double((normalised + 1) / 2 * (length - 1))
    else:
        coordinates = as_double(((normalised + 1) * length - 1) / 2)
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
