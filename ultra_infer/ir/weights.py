"""ONNX's external weights: finding them safely, mapping them, and writing them as a stream."""

import functools
import math
import mmap
import os
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.base.errors import ModelError
from ultra_infer.base.files import replacing
from ultra_infer.ir.model_file import check_start, read_start
from ultra_infer.ir.tensor import Array, dtype_kind

INLINE_BYTES = 1024
"""Smaller tensors stay in the structure, where shape inference and the engines' converters read them."""
_ALIGNMENT = 64
_mappings: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()
"""One for each file while any of its arrays lives: a mapping holds a descriptor, and those run out."""


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def stored_size(tensor: onnx.TensorProto) -> int:
    return math.ceil(math.prod(tensor.dims) * _bits(tensor.data_type) / 8)


@functools.cache
def _bits(data_type: int) -> int:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        raise ModelError(f"a tensor has the unknown data type {data_type}: the model is damaged") from None
    if dtype.itemsize > 1 or dtype_kind(dtype) == "bool":
        return dtype.itemsize * 8
    return int((ml_dtypes.finfo if dtype_kind(dtype) == "float" else ml_dtypes.iinfo)(dtype).bits)


def locate(tensor: onnx.TensorProto, folder: Path | None) -> tuple[Path, int, int]:
    """The file, offset and length of an external tensor, which must lie whole inside `folder`."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = fields.get("location", ""), fields.get("offset") or "0", stored_size(tensor)
    if folder is None:
        raise ModelError(
            f"the model keeps its weights in {location!r}, and has no folder to find that in. "
            "Give the model's path, not its bytes."
        )
    if not offset.isdecimal() or "\0" in location:
        raise ModelError(f"the place of the weight {tensor.name!r} is not valid: the model is damaged")
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise ModelError(
            f"the weights file {location!r} leads outside the model's folder, {folder}. "
            "Put a copy of it, not a link, beside the model."
        )
    if not path.is_file():
        raise ModelError(f"the weights file {folder / location} is missing. Keep it beside the model.")
    if (size := path.stat().st_size) < int(offset) + length:
        if size < 256:
            check_start(read_start(path), path)
        raise ModelError(
            f"the weights file {path} is truncated: {tensor.name!r} ends at byte "
            f"{int(offset) + length:,}, and the file has {size:,}."
        )
    return path, int(offset), length


def map_bytes(path: Path, offset: int, length: int) -> Array:
    """Copy-on-write, because some engines share only memory that is writable."""
    if length == 0:
        return np.empty(0, np.uint8)
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns)
        if (mapped := _mappings.get(key)) is None:
            mapped = _mappings[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.frombuffer(mapped, np.uint8, length, offset)


class WeightFile:
    """A data file that is being written. It appears when the block ends, if anything went into it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stack = ExitStack()
        self._file: BinaryIO | None = None

    def add(self, name: str, array: Array) -> onnx.TensorProto:
        """Writes an array, and returns the tensor that refers to it."""
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        if _bits(data_type) < 8:
            tensor = onnx.numpy_helper.from_array(array, name)
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            tensor = onnx.TensorProto(name=name, data_type=data_type, dims=array.shape)
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.store(tensor, data)
        return tensor

    def store(self, tensor: onnx.TensorProto, data: Array) -> None:
        """Makes `tensor` hold the bytes `data`: itself if they are few, else by reference."""
        del tensor.external_data[:]
        if data.size < INLINE_BYTES:
            tensor.ClearField("data_location")
            tensor.raw_data = data.tobytes()
            return
        if self._file is None:
            self._file = self._stack.enter_context(self._stack.enter_context(replacing(self._path)).open("wb"))
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        for key, value in (
            ("location", self._path.name),
            ("offset", self._file.tell()),
            ("length", data.size),
        ):
            tensor.external_data.add(key=key, value=str(value))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.ClearField("raw_data")
        self._file.write(data.data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
