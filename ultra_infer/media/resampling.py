"""Resizing as OpenCV does. Unlike Pillow, it does not smooth a picture that it shrinks, and models learn that."""

import numpy as np

from ultra_infer.ir.tensor import Array

METHODS = ("nearest", "bilinear", "bicubic")


def taps(source: int, target: int, method: str) -> tuple[Array, Array]:
    """The indexes and the weights, each [taps, target], that make one axis."""
    if method == "nearest":
        return (np.arange(target) * source // target)[None], np.ones((1, target), np.float32)
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    places = np.floor(centres) + np.array([0, 1] if method == "bilinear" else [-1, 0, 1, 2])[:, None]
    far = np.abs(places - centres)
    cubic = np.where(far < 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
    return places.clip(0, source - 1).astype(np.intp), (1 - far if method == "bilinear" else cubic).astype(np.float32)


def along(values: Array, axis: int, places: Array, weights: Array) -> Array:
    shape = (-1, *[1] * (values.ndim - axis - 1))
    total: Array = values.take(places[0], axis) * weights[0].reshape(shape)
    for place, weight in zip(places[1:], weights[1:], strict=True):
        total += values.take(place, axis) * weight.reshape(shape)
    return total


def resample(pixels: Array, width: int, height: int, method: str) -> Array:
    """Of [height, width, 3] bytes."""
    rows = along(pixels, 0, *taps(pixels.shape[0], height, method)).reshape(height, -1)
    places, weights = taps(pixels.shape[1], width, method)
    # Flat rows keep NumPy's inner loop long.
    flat = along(rows, 1, (places[..., None] * 3 + np.arange(3)).reshape(len(places), -1), weights.repeat(3, 1))
    result: Array = (flat + 0.5).clip(0, 255).astype(np.uint8).reshape(height, width, 3)
    return result
