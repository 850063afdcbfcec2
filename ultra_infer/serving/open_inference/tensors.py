"""Converting between NumPy arrays and the tensors of the Open Inference Protocol, in JSON or in binary."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.ir.arrays import storable
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.open_inference.infer_request import InputTensor

_DTYPE_BY_DATATYPE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
"""A datatype is the protocol's name for a NumPy dtype."""
_DATATYPE_BY_DTYPE = {dtype: datatype for datatype, dtype in _DTYPE_BY_DATATYPE.items()}

_JSON_TYPES_BY_KIND: dict[str, set[type]] = {"bool": {bool}, "integer": {int}, "float": {int, float}, "string": {str}}
"""The types of JSON values that a tensor of each kind accepts."""
_NON_FINITE_STRINGS = ("NaN", "Infinity", "-Infinity")
"""The floats that JSON has no number for."""
_STRING_LENGTH = struct.Struct("<I")
"""In binary, each string is this count of bytes followed by its UTF-8."""


def datatype_of(dtype: np.dtype[Any]) -> str:
    """Return the protocol's name for a dtype. One that it has no name for, such as float8, is sent as a wider one."""
    if dtype_kind(dtype) == "string":
        return "BYTES"
    if dtype in _DATATYPE_BY_DTYPE:
        return _DATATYPE_BY_DTYPE[dtype]
    wider_dtype = storable(np.empty(0, dtype)).dtype
    if wider_dtype in _DATATYPE_BY_DTYPE:
        return _DATATYPE_BY_DTYPE[wider_dtype]
    raise RequestError(400, f"the Open Inference Protocol has no type for {dtype}")


def describe_output(name: str, array: Array) -> dict[str, Any]:
    """Return an output's entry in a reply, without its values."""
    return {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}


def values_as_json(array: Array) -> Any:
    """Return an array's values as a flat list."""
    values = array.ravel()
    return values.tolist() if dtype_kind(array.dtype) == "string" else storable(values).tolist()


def values_as_binary(array: Array) -> memoryview:
    """Return an array's values as the protocol's bytes. Numbers are not copied."""
    datatype = datatype_of(array.dtype)
    if datatype == "BYTES":
        return memoryview(_strings_to_binary(array.ravel()))
    return array.ravel().astype(_DTYPE_BY_DATATYPE[datatype], copy=False).view(np.uint8).data


def decode_inputs(tensors: list[InputTensor], binaries: Sequence[memoryview], max_bytes: int) -> dict[str, Array]:
    """Return a request's inputs as arrays, by name. `binaries` has each one's bytes, which are empty if it has `data`.

    The shapes are held to `max_bytes` before any array is allocated.
    """
    if sum(map(_bytes_for_shape, tensors)) > max_bytes:
        message = f"the inputs' shapes ask for more than the limit of {max_bytes:,} bytes (serve.max_tensor_bytes)"
        raise RequestError(413, message)

    arrays = {}
    for tensor, binary in zip(tensors, binaries, strict=True):
        try:
            if tensor.name in arrays:
                raise ValueError("it is given twice")
            values = _decode_values(tensor, binary)
        except (ValueError, OverflowError, struct.error) as error:
            raise InputError(f"the input {tensor.name!r:.200}: {error}") from None
        arrays[tensor.name] = values.reshape(tensor.shape)
    return arrays


def _bytes_for_shape(tensor: InputTensor) -> int:
    """Return the memory that a tensor asks for.

    An empty axis counts as one, because an engine may size other tensors by the remaining axes.
    """
    dtype = _DTYPE_BY_DATATYPE.get(tensor.datatype)
    if dtype is None:
        hint = suggest(tensor.datatype[:60], _DTYPE_BY_DATATYPE)
        raise InputError(f"unknown datatype {tensor.datatype!r:.60}. {hint}")
    return math.prod(max(length, 1) for length in tensor.shape) * dtype.itemsize


def _decode_values(tensor: InputTensor, binary: memoryview) -> Array:
    """Return a tensor's values as a flat array."""
    is_binary = tensor.parameters.binary_data_size is not None
    is_json = tensor.data is not None
    if is_binary == is_json:
        raise ValueError("it needs either data or parameters.binary_data_size")

    dtype = _DTYPE_BY_DATATYPE[tensor.datatype]
    values = _from_binary(binary, dtype) if tensor.data is None else _from_json(tensor.data, dtype)
    expected_count = math.prod(tensor.shape)
    if values.size != expected_count:
        raise ValueError(f"its shape {tensor.shape} has {expected_count} values, and {values.size} came")
    return values


def _from_json(values: list[Any], dtype: np.dtype[Any]) -> Array:
    """Return JSON values, in a flat list or in nested ones, as a flat array.

    Their types are checked here, since NumPy alone would make an integer of 1.5, and a number of "1".
    """
    value_types = set(map(type, values))
    while value_types == {list}:
        if len(set(map(len, values))) > 1:
            raise ValueError("its nested lists differ in length")
        values = [value for row in values for value in row]
        value_types = set(map(type, values))

    kind = dtype_kind(dtype)
    allowed_types = _JSON_TYPES_BY_KIND[kind]
    # Only a tensor with a value of another type pays for a walk in Python.
    if not value_types <= allowed_types:
        if kind == "float":
            values = [float(value) if value in _NON_FINITE_STRINGS else value for value in values]
        for value in values:
            if type(value) not in allowed_types:
                raise ValueError(f"{value!r:.60} is not of type {_DATATYPE_BY_DTYPE[dtype]}")

    if kind == "float":
        return _checked_floats(values, dtype)
    if kind == "integer":
        return _checked_integers(values, dtype)
    return np.array(values, dtype)


def _checked_integers(values: list[int], dtype: np.dtype[Any]) -> Array:
    """Return the values as an array, unless one is out of the dtype's range."""
    limits = np.iinfo(dtype)
    if values and (min(values) < limits.min or max(values) > limits.max):
        raise ValueError(f"its values do not all fit {_DATATYPE_BY_DTYPE[dtype]}")
    return np.array(values, dtype)


def _checked_floats(values: list[float], dtype: np.dtype[Any]) -> Array:
    """Return the values as an array, unless a finite one would overflow to infinity in the dtype."""
    as_float64 = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        array = as_float64.astype(dtype)
    if (np.isinf(array) != np.isinf(as_float64)).any():
        raise ValueError(f"its values do not all fit {_DATATYPE_BY_DTYPE[dtype]}")
    return array


def _from_binary(data: memoryview, dtype: np.dtype[Any]) -> Array:
    """Return a tensor's bytes as a flat array. Numbers are not copied."""
    if dtype.hasobject:
        return _strings_from_binary(data)
    if dtype.kind == "b":  # Any byte but 0 is true, and NumPy's own booleans must be 0 or 1.
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    return np.frombuffer(data, dtype)


def _strings_from_binary(data: memoryview) -> Array:
    strings = []
    offset = 0
    while offset < len(data):
        length = _STRING_LENGTH.unpack_from(data, offset)[0]
        start = offset + _STRING_LENGTH.size
        end = start + length
        if end > len(data):
            raise ValueError("a string is longer than the bytes that are left")
        strings.append(str(data[start:end], "utf-8"))
        offset = end
    return np.array(strings, object)


def _strings_to_binary(strings: Array) -> bytes:
    parts = []
    for string in strings:
        encoded = string.encode()
        parts.append(_STRING_LENGTH.pack(len(encoded)) + encoded)
    return b"".join(parts)
