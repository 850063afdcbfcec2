"""Resizing as OpenCV does, in NumPy.

Unlike Pillow, OpenCV does not smooth an image that it shrinks, and a model that was trained with it has learnt that.

Each axis is resized separately. A target pixel is a weighted sum of a few source pixels, which are called its taps.
"""

import numpy as np

from ultra_infer.ir.tensor import Array

METHODS = ("nearest", "bilinear", "bicubic")
_CHANNELS = 3


def taps(source: int, target: int, method: str) -> tuple[Array, Array]:
    """Return the source indexes and the weights, each [taps, target], that resize an axis from `source` pixels."""
    if method == "nearest":
        indexes = np.arange(target) * source // target
        return indexes[None], np.ones((1, target), np.float32)

    # Where the centre of each target pixel lies on the source axis.
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    offsets = np.array([0, 1] if method == "bilinear" else [-1, 0, 1, 2])
    positions = np.floor(centres) + offsets[:, None]
    distances = np.abs(positions - centres)
    weights = 1 - distances if method == "bilinear" else _cubic_weights(distances)
    return positions.clip(0, source - 1).astype(np.intp), weights.astype(np.float32)


def resize_axis(values: Array, axis: int, indexes: Array, weights: Array) -> Array:
    """Return `values` resized along one axis, with indexes and weights such as `taps` gives."""
    later_axes = values.ndim - axis - 1
    weight_shape = (-1,) + (1,) * later_axes
    total: Array = values.take(indexes[0], axis) * weights[0].reshape(weight_shape)
    for tap_indexes, tap_weights in zip(indexes[1:], weights[1:], strict=True):
        total += values.take(tap_indexes, axis) * tap_weights.reshape(weight_shape)
    return total


def resample(pixels: Array, width: int, height: int, method: str) -> Array:
    """Resize bytes of [rows, columns, 3] to [height, width, 3], by one of `METHODS`."""
    row_indexes, row_weights = taps(pixels.shape[0], height, method)
    rows = resize_axis(pixels, 0, row_indexes, row_weights)

    # Columns and channels are flattened into one axis, which keeps NumPy's inner loop long.
    column_indexes, column_weights = taps(pixels.shape[1], width, method)
    channel_indexes = column_indexes[..., None] * _CHANNELS + np.arange(_CHANNELS)
    flat_indexes = channel_indexes.reshape(len(column_indexes), -1)
    resized = resize_axis(rows.reshape(height, -1), 1, flat_indexes, column_weights.repeat(_CHANNELS, 1))

    rounded: Array = (resized + 0.5).clip(0, 255).astype(np.uint8)
    return rounded.reshape(height, width, _CHANNELS)


def _cubic_weights(distances: Array) -> Array:
    """Return the cubic convolution kernel at distances from 0 to 2, with OpenCV's coefficient of -0.75."""
    near = (1.25 * distances - 2.25) * distances**2 + 1
    far = -0.75 * (distances - 1) * (distances - 2) ** 2
    return np.asarray(np.where(distances < 1, near, far))
