"""How far two runs of one model are apart."""

import math
from collections.abc import Sequence

import numpy as np

from ultra_infer.ir.tensor import Array, dtype_kind

TOLERANCES = {"fp64": 1e-3, "fp32": 1e-3, "fp16": 2e-2, "bf16": 8e-2, "int8": 0.15, "int4": 0.15}
"""The largest `relative_error` at which two engines count as giving the same answer."""


def relative_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst over all outputs: for floats, the largest difference over the largest expected size;
    for other types, the share of values that differ. Infinite if shapes differ, or where NaNs do.
    """
    if [np.shape(array) for array in got] != [np.shape(array) for array in expected]:
        return math.inf
    return max((_error(np.asarray(a), np.asarray(b)) for a, b in zip(got, expected, strict=True)), default=0.0)


def _error(got: Array, expected: Array) -> float:
    if not expected.size:
        return 0.0
    if dtype_kind(expected.dtype) != "float":
        return float(np.mean(got != expected))
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(got[finite] - expected[finite]).max(initial=0.0)
    # The floor keeps rounding noise around an all-zero output from counting as a large error.
    return float(difference / np.abs(expected[finite]).max(initial=1e-3))
