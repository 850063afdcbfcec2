"""Tensors as the Open Inference Protocol writes them, in JSON or in binary."""

import math
import struct
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from pydantic import Field, NonNegativeInt

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.ir.arrays import storable
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.serving.fields import Fields
from ultra_infer.serving.replies import Refusal

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}".upper(): np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"bool": {bool}, "integer": {int}, "float": {int, float}, "string": {str}}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_LENGTH = struct.Struct("<I")


class InputParameters(Fields):
    binary_data_size: NonNegativeInt | None = None


class InputTensor(Fields):
    name: str
    shape: Annotated[list[NonNegativeInt], Field(max_length=32)]
    datatype: Annotated[str, Field(examples=list(DTYPES))]
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


def datatype_of(dtype: np.dtype[Any]) -> str:
    """A type that the protocol has no name for travels widened."""
    if dtype_kind(dtype) == "string":
        return "BYTES"
    if name := _NAMES.get(dtype) or _NAMES.get(storable(np.empty(0, dtype)).dtype):
        return name
    raise Refusal(400, f"the Open Inference Protocol has no type for {dtype}")


def decode(tensors: list[InputTensor], binary: memoryview, limit: int) -> dict[str, Array]:
    """`binary` is what follows the JSON in the body."""
    if sum(map(_size, tensors)) > limit:
        raise Refusal(
            413, f"the inputs' shapes ask for more than the limit of {limit:,} bytes (serve.max_tensor_bytes)"
        )
    stated = sum(tensor.parameters.binary_data_size or 0 for tensor in tensors)
    if stated != len(binary):
        raise InputError(f"the inputs' binary_data_size come to {stated} bytes, and {len(binary)} follow the JSON")
    arrays = {}
    for tensor in tensors:
        size, dtype, count = tensor.parameters.binary_data_size, DTYPES[tensor.datatype], math.prod(tensor.shape)
        try:
            if tensor.name in arrays:
                raise ValueError("it is given twice")
            if (size is None) == (tensor.data is None):
                raise ValueError("it needs either data or parameters.binary_data_size")
            flat = _from_json(tensor.data or [], dtype) if size is None else _from_binary(binary[:size], dtype)
            if flat.size != count:
                raise ValueError(f"its shape {tensor.shape} has {count} values, and {flat.size} came")
        except (ValueError, OverflowError, struct.error) as error:
            raise InputError(f"the input {tensor.name!r:.200}: {error}") from None
        arrays[tensor.name], binary = flat.reshape(tensor.shape), binary[size or 0 :]
    return arrays


def encode(name: str, array: Array, binary: bool) -> tuple[dict[str, Any], bytes]:
    """The tensor's JSON, and the bytes that follow it."""
    datatype = datatype_of(array.dtype)
    head, flat = {"name": name, "datatype": datatype, "shape": array.shape}, array.ravel()
    if not binary:
        return head | {"data": storable(flat).tolist() if datatype != "BYTES" else flat.tolist()}, b""
    if datatype == "BYTES":
        data = b"".join(_LENGTH.pack(len(item)) + item for item in (text.encode() for text in flat))
    else:
        data = flat.astype(DTYPES[datatype], copy=False).tobytes()
    return head | {"parameters": {"binary_data_size": len(data)}}, data


def _size(tensor: InputTensor) -> int:
    """An empty axis counts as one, because an engine may size other tensors by the rest."""
    if tensor.datatype not in DTYPES:
        raise InputError(f"unknown datatype {tensor.datatype!r:.60}. {suggest(tensor.datatype[:60], DTYPES)}")
    return math.prod(max(length, 1) for length in tensor.shape) * DTYPES[tensor.datatype].itemsize


def _from_json(data: list[Any], dtype: np.dtype[Any]) -> Array:
    """NumPy alone would make an integer of 1.5, and a number of "1"."""
    while (types := set(map(type, data))) == {list}:
        if len(set(map(len, data))) > 1:
            raise ValueError("its nested lists differ in length")
        data = [value for row in data for value in row]
    kind = dtype_kind(dtype)
    if not types <= _JSON_TYPES[kind]:
        data = [float(value) if kind == "float" and value in _NOT_FINITE else value for value in data]
        for value in data:
            if type(value) not in _JSON_TYPES[kind]:
                raise ValueError(f"{value!r:.60} is not of type {_NAMES[dtype]}")
    if kind == "integer" and data and not np.iinfo(dtype).min <= min(data) <= max(data) <= np.iinfo(dtype).max:
        raise ValueError(f"its values do not all fit {_NAMES[dtype]}")
    if kind != "float":
        return np.array(data, dtype)
    wide = np.array(data, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    if (np.isinf(narrow) != np.isinf(wide)).any():
        raise ValueError(f"its values do not all fit {_NAMES[dtype]}")
    return narrow


def _from_binary(data: memoryview, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    if not dtype.hasobject:
        return np.frombuffer(data, dtype)
    texts, start = [], 0
    while start < len(data):
        end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
        if end > len(data):
            raise ValueError("a string is longer than the bytes that are left")
        texts.append(str(data[start + _LENGTH.size : end], "utf-8"))
        start = end
    return np.array(texts, object)
