"""The operators that make a tensor, or give one another type."""

import math
from typing import Any

import numpy as np
import onnx

from ultra_infer_reference.operators.arrays import Array, dtype_of, integers, is_float
from ultra_infer_reference.operators.registry import operator

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}

_SATURATING_FLOATS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


@operator("Constant")
def constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    return np.asarray(value, _CONSTANT_TYPES.get(name))


@operator("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return np.full(integers(shape), np.float32(0) if value is None else value.reshape(()))


@operator("Range")
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    dtype = start.dtype
    if delta.item() == 0:
        raise ValueError("delta is zero")
    if not is_float(dtype):
        count = len(range(start.item(), limit.item(), delta.item()))
        return np.asarray(start.item() + np.arange(count) * delta.item()).astype(dtype)
    first, end, step = (float(value.item()) for value in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    return np.asarray(first + np.arange(count) * step).astype(dtype)


@operator("Cast", since=6)
def cast(x: Array, *, to: int, **rounding: Any) -> Array:
    return converted(x, dtype_of(to), **rounding)


@operator("CastLike")
def cast_like(x: Array, like: Array, **rounding: Any) -> Array:
    return converted(x, like.dtype, **rounding)


def converted(x: Array, dtype: np.dtype[Any], saturate: int = 1, round_mode: str = "up") -> Array:
    """Return the array in another type, by the rules of Cast."""
    if x.dtype == dtype:
        return x
    if dtype.kind in "OU":
        return (x.astype(np.uint8) if x.dtype.kind == "b" else _in_numpy_type(x)).astype(str).astype(object)
    values = _parsed(x, dtype) if x.dtype.kind in "OU" else _in_numpy_type(x)
    if saturate and dtype.name in _SATURATING_FLOATS:
        return onnx.numpy_helper.saturate_cast(values, dtype)
    if dtype.name == "float8_e8m0fnu":
        return onnx.numpy_helper.to_float8e8m0(values, bool(saturate), round_mode).astype(dtype)
    return values.astype(dtype)


def _in_numpy_type(x: Array) -> Array:
    """Return the array in one of NumPy's own types, since the added ones do not all convert to each other."""
    if x.dtype.type.__module__ == "numpy":
        return x
    return x.astype(np.float32 if is_float(x.dtype) else np.int8)


def _parsed(texts: Array, dtype: np.dtype[Any]) -> Array:
    """Return the numbers that strings spell. Integers are not read as floats, which would round the large ones."""
    if dtype.kind in "iu":
        numbers = [int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in texts.flat]
        return np.array(numbers, dtype).reshape(texts.shape)
    return texts.astype(np.float64)
