"""This module draws the values of random tensors: ordinary ones, ties, and extremes."""

import numpy as np

from ultra_infer.ir.tensor import Array

STYLES = {"normal": 50, "ties": 26, "extreme": 12, "tiny": 4, "wide": 5, "non_finite": 3}
"""The styles in which a graph's inputs are drawn, each with its weight."""

_EXTREME_FLOATS = (0.0, 1e-12, 1e-7, 3e-6, 1e-4, 0.49999997, 1.0, 17.0, 50.0, 89.0, 104.0, 1e3, 65536.5, 2.0**24, 1e9)
"""These lie where exponentials overflow, where an epsilon matters, and where a float has no fraction left."""
_EXTREME_HALVES = (0.0, 1e-4, 1e-3, 0.4998, 1.0, 9.0, 12.0, 17.0, 100.0, 250.0)
_EXTREME_INTEGERS = (100, 127, 128, 255, 256, 2**15, 2**24 + 1, 2**31 - 1, 2**31, 2**32 + 3, 2**53 + 1)
_NON_FINITE = (np.inf, -np.inf, -np.inf, np.nan)


def draw(random: np.random.RandomState, dtype: str, shape: tuple[int, ...], style: str, domain: str) -> Array:
    """Return an array in one of `STYLES`. `domain` is 'any', 'positive', 'nonzero', or 'unit' for -1 to 1."""
    if dtype == "bool":
        return np.asarray(random.random_sample(shape) < 0.5)
    if np.dtype(dtype).kind == "f":
        values = _draw_floats(random, dtype, shape, style)
    else:
        values = _draw_integers(random, dtype, shape, style)

    if domain == "unit":
        values = np.clip(values / 2, -1, 1)
    if domain == "positive":
        values = np.where(values < 0, -np.maximum(values, -_largest(dtype)), values)
    if domain in ("positive", "nonzero"):
        values = np.where(values == 0, 1, values)
    return np.asarray(values, dtype)


def _largest(dtype: str) -> float:
    return np.inf if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max


def _draw_floats(random: np.random.RandomState, dtype: str, shape: tuple[int, ...], style: str) -> Array:
    values = random.standard_normal(shape)
    if style == "ties":
        values = random.randint(-6, 7, shape) * random.choice([0.5, 1.0, 1.0, 7.0])
    elif style == "tiny":
        values = values * (1e-2 if dtype == "float16" else 1e-5)
    elif style == "wide":
        values = values * 30
    elif style == "extreme":
        magnitudes = random.choice(_EXTREME_HALVES if dtype == "float16" else _EXTREME_FLOATS, shape)
        values = np.where(random.random_sample(shape) < 0.5, magnitudes * np.sign(values), values)
    elif style == "non_finite":
        values = np.where(random.random_sample(shape) < 0.2, random.choice(_NON_FINITE), values)
    return np.asarray(values + 0.0, dtype)  # Adding zero leaves no negative zero.


def _draw_integers(random: np.random.RandomState, dtype: str, shape: tuple[int, ...], style: str) -> Array:
    limits = np.iinfo(dtype)
    reach = {"ties": 2, "wide": 100}.get(style, 9)
    values = np.asarray(random.randint(max(-reach, limits.min), reach + 1, shape), dtype)
    if style != "extreme":
        return values
    candidates = [limits.min, limits.max, *_EXTREME_INTEGERS, *(-value for value in _EXTREME_INTEGERS)]
    extremes = np.array([value for value in candidates if limits.min <= value <= limits.max], dtype)
    return np.where(random.random_sample(shape) < 0.4, random.choice(extremes, shape), values)
