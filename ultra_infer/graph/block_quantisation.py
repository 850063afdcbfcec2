"""The arithmetic that rounds a weight matrix to 8 or 4 bits.

Each row is cut into blocks, and each block has a scale and a zero point. A weight is stored as an unsigned integer
level, and read back as (level - zero point) * scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ultra_infer.ir.tensor import Array

INT8_ZERO_POINT = 128
"""The zero point of every 8-bit block, which is the middle of a byte."""
_INT8_MAX_OFFSET = 127
_INT4_MAX_LEVEL = 15
_INT4_RANGE_FACTORS = np.array([1.04, 1, 0.96, 0.92, 0.88, 0.84], np.float32)
"""The ranges that are tried for a 4-bit block, as shares of the range of its values.

A narrower range clips the extremes, and rounds the rest more finely.
"""
INT4_MIDDLE = 8
_LEVELS_OF_THE_PEAK = np.array([6.9, 7.3, 7.7, 8, 8.3, 8.7, 9.1], np.float32)
"""How many steps from zero the largest value of a centred block is tried at. Beyond 8, it is clipped."""
CENTRED_INT4 = "centred int4"
"""The name of the 4-bit scheme whose zero points are all `INT4_MIDDLE`."""
_VALUES_PER_CHUNK = 2**16
"""How many values are rounded at a time, so that the temporary arrays stay in the CPU's cache."""


@dataclass(frozen=True)
class Quantised:
    """Rounded weights, with the scale and the zero point of each block."""

    levels: Array
    scales: Array
    zero_points: Array


def _round_to_8_bits(blocks: Array) -> Quantised:
    """Round each column, which is one block, symmetrically around the middle of a byte."""
    scales = _ones_for_zeros(np.abs(blocks).max(axis=0) / _INT8_MAX_OFFSET)
    levels = np.rint(blocks / scales) + INT8_ZERO_POINT
    return Quantised(levels, scales, np.array(INT8_ZERO_POINT))


def _round_to_4_bits(blocks: Array) -> Quantised:
    """Round each column, which is one block, in whichever of several ranges leaves the least squared error."""
    # The range always includes zero, since the zero point must be one of the levels.
    low = blocks.min(axis=0, initial=0)
    high = blocks.max(axis=0, initial=0)

    # Each range is centred on the block's values.
    step_sizes = _ones_for_zeros((high - low) / _INT4_MAX_LEVEL) * _INT4_RANGE_FACTORS[:, None]
    zero_points = np.rint(_INT4_MAX_LEVEL / 2 - (high + low) / 2 / step_sizes).clip(0, _INT4_MAX_LEVEL)
    return _round_in_best_range(blocks, step_sizes, zero_points)


def _round_to_4_bits_around_the_middle(blocks: Array) -> Quantised:
    """Do as `_round_to_4_bits` does with a zero point of 8, which an engine need not read.

    There is one more level below that than above it, so the scale takes the sign that puts a block's peak there.
    """
    low = blocks.min(axis=0)
    high = blocks.max(axis=0)
    peaks = np.where(high > -low, high, low)
    peaks[peaks == 0] = 1
    step_sizes = peaks / -_LEVELS_OF_THE_PEAK[:, None]
    rounded = _round_in_best_range(blocks, step_sizes, np.full_like(step_sizes, INT4_MIDDLE))
    return Quantised(rounded.levels, rounded.scales, np.array(INT4_MIDDLE))


def _round_in_best_range(blocks: Array, step_sizes: Array, zero_points: Array) -> Quantised:
    """Round each block in the range that leaves the least squared error. The ranges are [ranges, blocks]."""
    # For offsets q and values x, the scale with the least squared error is (q . x) / (q . q).
    # It leaves the error (x . x) - scale * (q . x), so the range with the largest scale * (q . x) wins.
    offsets_dot_values = []
    offsets_dot_offsets = []
    for step_size, zero_point in zip(step_sizes, zero_points, strict=True):
        offsets = _offsets_from_zero_point(blocks, step_size, zero_point)
        offsets_dot_values.append(np.einsum("ij,ij->j", offsets, blocks))
        offsets_dot_offsets.append(np.einsum("ij,ij->j", offsets, offsets))
    correlations = np.array(offsets_dot_values)
    scales = correlations / _ones_for_zeros(np.array(offsets_dot_offsets))
    best_ranges = (scales * correlations).argmax(axis=0)

    best = (best_ranges, np.arange(blocks.shape[1]))  # This index picks each block's best range.
    levels = _offsets_from_zero_point(blocks, step_sizes[best], zero_points[best]) + zero_points[best]
    # A centred block's scale may be negative, which `_ones_for_zeros` would replace too.
    best_scales = np.where(scales[best] == 0, np.float32(1), scales[best])
    return Quantised(levels, best_scales, zero_points[best])


def _offsets_from_zero_point(blocks: Array, step_size: Array, zero_point: Array) -> Array:
    """Return each value as a whole number of steps from zero, clipped to what 4 bits can hold."""
    offsets: Array = np.rint(blocks / step_size)
    np.maximum(offsets, -zero_point, out=offsets)
    np.minimum(offsets, _INT4_MAX_LEVEL - zero_point, out=offsets)
    return offsets


def _ones_for_zeros(values: Array) -> Array:
    """Replace what is not positive with 1, since a block of zeros needs a scale that can be divided by too."""
    return np.where(values > 0, values, np.float32(1))


@dataclass(frozen=True)
class _Scheme:
    """How one precision is rounded and stored."""

    dtype: DTypeLike
    block_sizes: tuple[int, ...]
    """In order of preference."""
    round_blocks: Callable[[Array], Quantised]


_SCHEMES = {
    "int8": _Scheme(np.uint8, (64, 32, 16), _round_to_8_bits),
    "int4": _Scheme(ml_dtypes.uint4, (32, 16), _round_to_4_bits),
    CENTRED_INT4: _Scheme(ml_dtypes.uint4, (32, 16), _round_to_4_bits_around_the_middle),
}
QUANTISED_PRECISIONS = tuple(_SCHEMES)


def block_size_for(width: int, precision: str) -> int:
    """Return the first of the precision's block sizes that divides a row of `width` values, or else `width`."""
    for size in _SCHEMES[precision].block_sizes:
        if width % size == 0:
            return size
    return width


def quantise(values: Array, block_size: int, precision: str) -> Quantised:
    """Round a matrix to one of the `QUANTISED_PRECISIONS`.

    The levels have the matrix's shape. The scales and the zero points are [rows, blocks in a row].
    """
    scheme = _SCHEMES[precision]
    blocks = values.reshape(-1, block_size)
    levels = np.empty(blocks.shape, np.uint8)
    scales = np.empty(len(blocks), np.float32)
    zero_points = np.empty(len(blocks), np.uint8)

    blocks_per_chunk = max(_VALUES_PER_CHUNK // block_size, 1)
    for start in range(0, len(blocks), blocks_per_chunk):
        chunk = slice(start, start + blocks_per_chunk)
        # With a block in each column, NumPy's inner loops are long.
        rounded = scheme.round_blocks(np.ascontiguousarray(blocks[chunk].T))
        levels[chunk] = rounded.levels.T
        scales[chunk] = rounded.scales
        zero_points[chunk] = rounded.zero_points

    by_row = (len(values), -1)
    return Quantised(
        levels=levels.reshape(by_row).view(scheme.dtype),
        scales=scales.reshape(by_row),
        zero_points=zero_points.reshape(by_row).view(scheme.dtype),
    )
