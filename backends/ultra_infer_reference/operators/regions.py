"""The operators of detectors that work on boxes."""

import math
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, at_least_single
from ultra_infer_reference.operators.registry import operator


@operator("RoiAlign")
def roi_align(
    x: Array,
    boxes: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    """The default for the coordinates is that of operator set 10, which has no such attribute."""
    if np.any((batch_indices < 0) | (batch_indices >= len(x))):
        raise IndexError(f"a batch index is out of range for {len(x)} images")
    channels, height, width = x.shape[1:]
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = at_least_single(boxes) * spatial_scale - (0.5 if is_half_pixel else 0)
    sizes = corners[:, 2:] - corners[:, :2]
    if not is_half_pixel:
        sizes = np.maximum(sizes, 1)

    result = np.zeros((len(boxes), channels, output_height, output_width), x.dtype)
    for index, image_index in enumerate(batch_indices):
        rows = _sample_points(corners[index, 1], sizes[index, 1], output_height, sampling_ratio)
        columns = _sample_points(corners[index, 0], sizes[index, 0], output_width, sampling_ratio)
        if rows.size == 0 or columns.size == 0:
            continue
        terms = [
            as_double(x[image_index][:, row[:, :, None, None], column]) * row_weight[:, :, None, None] * column_weight
            for row, row_weight in _neighbours(rows, height)
            for column, column_weight in _neighbours(columns, width)
        ]
        # Each term is [channels, output row, sample, output column, sample].
        if mode == "max":
            result[index] = np.max(terms, axis=(0, 3, 5))
        else:
            result[index] = np.sum(terms, axis=0).mean(axis=(2, 4))
    return result


def _sample_points(start: Any, size: Any, bins: int, sampling_ratio: int) -> Any:
    """Return the coordinates of the samples along one axis of a box, with a row for each bin."""
    bin_size = size / size.dtype.type(bins)
    samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(bin_size), 0)
    bin_starts = start + np.arange(bins, dtype=size.dtype) * bin_size
    return bin_starts[:, None] + (np.arange(samples, dtype=size.dtype) + 0.5) * bin_size / samples


def _neighbours(points: Array, length: int) -> list[tuple[Array, Array]]:
    """Return the indices and the weights of the two pixels around each point. Far outside, both weigh nothing."""
    is_near = (points >= -1) & (points <= length)
    clipped = np.clip(as_double(points), 0, length - 1)
    below = np.floor(clipped).astype(np.int64)
    fraction = clipped - below
    return [(below, (1 - fraction) * is_near), (np.minimum(below + 1, length - 1), fraction * is_near)]
