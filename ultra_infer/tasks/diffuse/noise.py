"""The noise that a picture is made from: the caller's own, or random numbers from a seed."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.ir.tensor import Array, dtype_kind

_SEED_RANGE = 2**64
"""NumPy refuses a negative seed, so a seed wraps around in this range."""


def noise_samples(shape: tuple[int, ...], steps: int, seed: int | None, noise: Any) -> Iterator[Array]:
    """Return an endless series of float32 samples of `shape`: those in `noise`, if any, and then random ones.

    A run starts from the first. DDPM takes one more at each step.
    """
    if seed is not None:
        seed = _checked_seed(seed)
    if noise is None:
        return _random_samples(shape, seed)

    supplied = _checked_noise(noise, shape, steps)
    # Supplied noise gives the same picture each time, even with no seed.
    return itertools.chain(supplied, _random_samples(shape, seed or 0))


def _random_samples(shape: tuple[int, ...], seed: int | None) -> Iterator[Array]:
    generator = np.random.default_rng(seed)
    while True:
        yield generator.standard_normal(shape, np.float32)


def _checked_seed(seed: object) -> int:
    """Return a seed as NumPy takes it, or raise an InputError."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise InputError(f"a seed is a whole number, got {seed!r:.40}")
    return int(seed) % _SEED_RANGE


def _checked_noise(noise: Any, shape: tuple[int, ...], steps: int) -> Array:
    """Return the caller's noise as float32 of [samples, *shape], or raise an InputError."""
    try:
        samples = np.asarray(noise)
    except ValueError:
        raise InputError("the lists in `noise` differ in length") from None
    if samples.ndim == len(shape):
        samples = samples[None]

    # DDPM adds no noise at timestep 0, so the sample for the last step may be left out.
    has_right_shape = samples.shape[1:] == shape and len(samples) in (1, steps, steps + 1)
    if not (has_right_shape and dtype_kind(samples.dtype) == "float" and np.isfinite(samples).all()):
        raise InputError(
            f"noise must be finite floats of shape {list(shape)}, or {steps + 1} of those; "
            f"got {samples.dtype}{list(np.shape(noise))}"
        )
    return samples.astype(np.float32)
