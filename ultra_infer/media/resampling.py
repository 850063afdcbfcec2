"""Resizing as OpenCV does, in NumPy.

Unlike Pillow, OpenCV does not smooth an image that it shrinks, and a model that was trained with it has learnt that.

Each axis is resized separately. A target pixel is a weighted sum of a few source pixels, which are called its taps.
"""

import functools
from typing import Any

import numpy as np
from PIL import Image

from ultra_infer.ir.tensor import Array

METHODS = ("nearest", "bilinear", "bicubic")
_CHANNELS = 3
_BYTES_IN_A_PIXEL = 4
_WEIGHT_OF_ONE = 2**11
_PIXELS_IN_A_BAND = 2**14
"""The rows are resized a few at a time, so that the intermediate values stay in the CPU's cache."""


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


def resize_bilinear(image: Image.Image, width: int, height: int) -> Image.Image:
    """Resize an RGB image to the very bytes that OpenCV gives. Where that is installed, it does the work, faster."""
    # Pillow keeps four bytes for a pixel, so this form takes the least copying.
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, _BYTES_IN_A_PIXEL)
    opencv = _installed_opencv()
    resized = opencv.resize(pixels, (width, height)) if opencv else resize_in_fixed_point(pixels, width, height)
    return Image.frombytes("RGB", (width, height), resized.data, "raw", "RGBX")


@functools.cache
def _installed_opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def resize_in_fixed_point(pixels: Array, width: int, height: int) -> Array:
    """Resize bytes of [rows, columns, 4] bilinearly, in OpenCV's integer arithmetic."""
    columns, column_weights = _fixed_point_taps(pixels.shape[1], width, is_across=True)
    rows, row_weights = _fixed_point_taps(pixels.shape[0], height, is_across=False)
    words = pixels.view(np.uint32)[..., 0]  # A pixel is gathered as one number.

    resized = np.empty((height, width * _BYTES_IN_A_PIXEL), np.uint8)
    if not column_weights[1].any() and not row_weights[1].any():  # As from 1920 to 640, no pixel is a blend.
        resized[:] = words.take(rows[0], 0).take(columns[0], 1).view(np.uint8)
    else:
        byte_weights = column_weights.repeat(_BYTES_IN_A_PIXEL, 1)
        band_height = max(_PIXELS_IN_A_BAND // width, 1)
        for top in range(0, height, band_height):
            band = slice(top, top + band_height)
            resized[band] = _blend(words, rows[:, band], row_weights[:, band], columns, byte_weights)
    return resized.reshape(height, width, _BYTES_IN_A_PIXEL)


def _fixed_point_taps(source: int, target: int, is_across: bool) -> tuple[Array, Array]:
    """Return bilinear taps whose weights are whole numbers. OpenCV treats the ends of the two axes differently."""
    centres = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    if is_across:
        centres = centres.clip(0, source - 1)
    before = np.floor(centres)
    share_of_after = centres - before
    indexes = np.stack([before, before + 1]).clip(0, source - 1).astype(np.intp)
    return indexes, np.rint(np.stack([1 - share_of_after, share_of_after]) * _WEIGHT_OF_ONE).astype(np.int32)


def _blend(pixels: Array, rows: Array, row_weights: Array, columns: Array, byte_weights: Array) -> Array:
    """Return the bytes of some target rows, blended across and then down.

    Each of the two weights has 11 bits of fraction. OpenCV shifts those 22 bits out in three steps and rounds only in
    the last, and the same steps are needed to get the same bytes.
    """
    needed_rows, places = np.unique(rows, return_inverse=True)
    source_rows = pixels.take(needed_rows, 0)
    across = source_rows.take(columns[0], 1).view(np.uint8) * byte_weights[0]
    across += source_rows.take(columns[1], 1).view(np.uint8) * byte_weights[1]
    across >>= 4

    both = across.take(places.reshape(rows.shape), 0)
    both *= row_weights[:, :, None]
    both >>= 16
    total: Array = both[0] + both[1]
    total += 2
    total >>= 2
    return total


def _cubic_weights(distances: Array) -> Array:
    """Return the cubic convolution kernel at distances from 0 to 2, with OpenCV's coefficient of -0.75."""
    near = (1.25 * distances - 2.25) * distances**2 + 1
    far = -0.75 * (distances - 1) * (distances - 2) ** 2
    return np.asarray(np.where(distances < 1, near, far))
