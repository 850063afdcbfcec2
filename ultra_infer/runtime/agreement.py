"""A measure of how far two runs of one model are apart, and how far they may be at each precision."""

import math
from collections.abc import Sequence

import numpy as np

from ultra_infer.ir.tensor import Array, dtype_kind

TOLERANCES = {"fp64": 1e-3, "fp32": 1e-3, "fp16": 2e-2, "bf16": 8e-2, "int8": 0.15, "int4": 0.15}
"""The largest `relative_error` at which two engines count as giving the same answer."""

QUANTISED_PRECISIONS = ("int8", "int4")

_SMALLEST_MAGNITUDE = 1e-3
"""Differences are divided by at least this, so that rounding noise around an all-zero output is no large error."""


def relative_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return the error of the output that is furthest from what was expected.

    For floats, that is the largest difference divided by the largest expected magnitude. For other types, it is the
    share of values that differ. It is infinite if the shapes differ, or if NaNs and infinities do not match.
    """
    if [np.shape(array) for array in got] != [np.shape(array) for array in expected]:
        return math.inf
    errors = [
        _output_error(np.asarray(got_array), np.asarray(expected_array))
        for got_array, expected_array in zip(got, expected, strict=True)
    ]
    return max(errors, default=0.0)


def error_at(precision: str, got: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return the error to compare with a precision's tolerance.

    One engine may round a quantised model's activations and another not, which moves a few values far. So there, the
    length of the difference over the length of the output counts instead, if that is smaller.
    """
    error = relative_error(got, expected)
    if precision not in QUANTISED_PRECISIONS or math.isinf(error):
        return error
    return min(error, max(map(_error_in_length, got, expected), default=0.0))


def _error_in_length(got: Array, expected: Array) -> float:
    got, expected = np.asarray(got), np.asarray(expected)
    if dtype_kind(expected.dtype) != "float":
        return _output_error(got, expected)
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    difference = got[finite].astype(np.float64) - wanted
    return math.sqrt(np.square(difference).sum() / max(np.square(wanted).sum(), _SMALLEST_MAGNITUDE**2))


def _output_error(got: Array, expected: Array) -> float:
    if not expected.size:
        return 0.0
    if dtype_kind(expected.dtype) != "float":
        return float(np.mean(got != expected))

    got = got.astype(np.float64)
    expected = expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(got[finite] - expected[finite]).max(initial=0.0)
    magnitude = np.abs(expected[finite]).max(initial=_SMALLEST_MAGNITUDE)
    return float(difference / magnitude)
