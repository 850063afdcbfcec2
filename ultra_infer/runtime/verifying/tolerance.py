"""Says whether two backends' tensors count as equal at a precision."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import QUANTISED_PRECISIONS, TOLERANCES

_PRECISION_OF_DTYPE = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_QUANTISED_DTYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")

_SHARE_OF_LARGEST_VALUE = 0.05
"""At full precision, a value's error is measured against its own size plus this share of the tensor's largest."""
_ABSOLUTE_TOLERANCE = 1e-6
_ORDINARY_RANGE = (-1e4, 1e30)
"""A value outside this may stand for infinity, as in an attention mask, and says nothing of the others' scale."""


def lowest_precision(*precisions: str) -> str:
    """Return the precision that rounds the most."""
    return max(precisions, key=TOLERANCES.__getitem__)


def precision_of_dtype(dtype: np.dtype[Any]) -> str:
    """Return the precision of a float type. One of 8 bits or fewer counts as 'int8'."""
    return _PRECISION_OF_DTYPE.get(dtype.name, "int8")


def is_reduced(precision: str) -> bool:
    """Return whether a precision is below fp32."""
    return TOLERANCES[precision] > TOLERANCES["fp32"]


def differing(answer: Mapping[str, Array], expected: Mapping[str, Array], precision: str) -> list[str]:
    """Return the names of the tensors in `answer` that are not as expected. Those not in `expected` are passed over."""
    return [
        name
        for name, array in answer.items()
        if name in expected and not _is_close(np.asarray(array), np.asarray(expected[name]), precision)
    ]


def _is_close(got: Array, expected: Array, precision: str) -> bool:
    return (got.shape, got.dtype) == (expected.shape, expected.dtype) and not wrong_values(
        got, expected, precision
    ).any()


def is_measured(dtype: np.dtype[Any], precision: str) -> bool:
    """Return whether values of a type can be near each other. Indices, flags and text are either equal or not."""
    return dtype_kind(dtype) == "float" or (precision in QUANTISED_PRECISIONS and dtype.name in _QUANTISED_DTYPES)


def wrong_values(got: Array, expected: Array, precision: str) -> Array:
    """Return a mask of the values that are too far from those expected. Both arrays have the same shape."""
    if not is_measured(expected.dtype, precision):
        return np.asarray(got != expected)
    if dtype_kind(expected.dtype) == "float":
        precision = lowest_precision(precision, precision_of_dtype(expected.dtype))

    values = _widened(expected)
    magnitude = np.where(np.isfinite(values), np.abs(values), 0)
    low, high = _ORDINARY_RANGE
    largest = magnitude.max(initial=0, where=(low < values) & (values < high))
    # At a reduced precision, the rounding of a layer's large values spills into the small ones of the next.
    scale = np.maximum(magnitude, largest) if is_reduced(precision) else magnitude + _SHARE_OF_LARGEST_VALUE * largest
    return np.asarray(distance(got, expected) > TOLERANCES[precision] * scale + _ABSOLUTE_TOLERANCE)


def distance(got: Array, expected: Array) -> Array:
    """Return how far apart each pair of numbers is. NaN and the infinities are infinitely far from all others."""
    got = _widened(got)
    expected = _widened(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.abs(got - expected)
    is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(difference), np.inf, difference))


def _widened(array: Array) -> Array:
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
