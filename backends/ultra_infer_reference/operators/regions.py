"""The operators of detectors that work on boxes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, at_least_single, integers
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

    channels_last = np.ascontiguousarray(np.moveaxis(at_least_single(x), 1, -1))
    result = np.zeros((len(boxes), channels, output_height, output_width), x.dtype)
    for index, image_index in enumerate(batch_indices):
        rows = _sample_points(corners[index, 1], sizes[index, 1], output_height, sampling_ratio)
        columns = _sample_points(corners[index, 0], sizes[index, 0], output_width, sampling_ratio)
        if rows.size == 0 or columns.size == 0:
            continue
        # Each term is [output row, sample, output column, sample, channels].
        terms = (
            channels_last[image_index][row[:, :, None, None], column]
            * (row_weight[:, :, None, None] * column_weight)[..., None].astype(channels_last.dtype)
            for row, row_weight in _neighbours(rows, height)
            for column, column_weight in _neighbours(columns, width)
        )
        if mode == "max":
            # ONNX's test takes the largest weighted pixel, and not the largest interpolated sample.
            bins = functools.reduce(np.maximum, terms).max(axis=(1, 3))
        else:
            bins = functools.reduce(np.add, terms).mean(axis=(1, 3))
        result[index] = np.moveaxis(bins, -1, 0)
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


@operator("MaxRoiPool")
def max_roi_pool(x: Array, boxes: Array, *, pooled_shape: Sequence[int], spatial_scale: float) -> Array:
    """As in Fast R-CNN, corners are rounded to whole pixels, and a bin outside the image is zero."""
    result = np.zeros((len(boxes), x.shape[1], *pooled_shape), x.dtype)
    for index, box in enumerate(at_least_single(boxes)):
        corners = box[1:] * spatial_scale
        left, top, right, bottom = integers(np.trunc(corners + np.copysign(0.5, corners)))
        for row, rows in enumerate(_bins(top, bottom, pooled_shape[0])):
            for column, columns in enumerate(_bins(left, right, pooled_shape[1])):
                pixels = x[int(box[0]), :, rows, columns]
                if pixels.size:
                    result[index, :, row, column] = pixels.max(axis=(1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    """Return the slices that divide the pixels from `first` to `last`. Neighbours share a pixel that is cut."""
    size = max(last - first + 1, 1)
    edges = [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
    return [slice(max(first + start, 0), max(first + end, 0)) for start, end in edges]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    """Of equal scores, the earlier box comes first. A box must score above the threshold."""
    if center_point_box:
        first, second = boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2
    else:
        first, second = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    limit, most_overlap = _scalar(max_per_class, 0), _scalar(iou_threshold, 0)
    least_score = _scalar(score_threshold, None)

    selected = []
    for image, label in np.ndindex(scores.shape[:2]):
        candidates = np.argsort(-scores[image, label], kind="stable")
        if least_score is not None:
            candidates = candidates[scores[image, label, candidates] > least_score]
        kept = _suppress(first[image, candidates], second[image, candidates], limit, most_overlap)
        selected += [(image, label, box) for box in candidates[kept]]
    return np.array(selected, np.int64).reshape(len(selected), 3)


def _scalar(value: Array | None, default: Any) -> Any:
    return default if value is None or value.size == 0 else value.flat[0]


def _suppress(low: Array, high: Array, limit: int, most_overlap: float) -> list[int]:
    """Return the boxes that no earlier kept box overlaps too much, given their low and high corners, best first."""
    low, high = np.ascontiguousarray(low.T), np.ascontiguousarray(high.T)
    areas = (high - low).prod(0)
    is_candidate = np.ones(len(areas), bool)
    kept: list[int] = []
    while len(kept) < limit and is_candidate.any():
        best = int(is_candidate.argmax())
        kept.append(best)
        sides = np.maximum(np.minimum(high, high[:, best, None]) - np.maximum(low, low[:, best, None]), 0)
        intersections = sides[0] * sides[1]
        is_candidate[intersections / (areas[best] + areas - intersections) > most_overlap] = False
        is_candidate[best] = False
    return kept
