"""This module holds what the operators share about types and axes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Integers: TypeAlias = Sequence[int] | Array
"""A list of integers, which is an attribute in some versions of an operator and an input in others."""


def dtype_of(data_type: int) -> np.dtype[Any]:
    """Return NumPy's type for one of ONNX's."""
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(data_type))


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether a type is a float. To NumPy, bfloat16 and the 8-bit floats are of no numeric kind."""
    return dtype.kind == "f" or "float" in dtype.name


def as_double(x: Array) -> Array:
    """Return the array in float64, in which a formula of several steps neither overflows nor gathers rounding."""
    return x.astype(np.float64, copy=False)


def at_least_single(x: Array) -> Array:
    """Return a narrow float array in float32, and any other array as it is."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def value_range(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a type, which for floats are the infinities."""
    if dtype.kind == "b":
        return False, True
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -np.inf, np.inf


def integers(values: Integers) -> list[int]:
    """Return an attribute's or an input's values as a flat list of Python's integers, which cannot overflow."""
    return [int(value) for value in np.ravel(values)]


def positive_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front, and raise if a tensor of this rank does not have it."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def along_axis(values: Array, axis: int, rank: int) -> Array:
    """Return a vector reshaped so that it broadcasts along one axis of a tensor of this rank."""
    shape = [1] * rank
    shape[axis] = values.size
    return values.reshape(shape)
