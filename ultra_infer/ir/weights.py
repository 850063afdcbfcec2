"""How ONNX stores a weight, and a writer that streams weights into an external data file.

A stored tensor either holds its bytes itself, or is "external" and refers to a range of a file beside the model.
`external_data` reads such files.
"""

import functools
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.base.errors import ModelError
from ultra_infer.base.files import replacing
from ultra_infer.ir.tensor import Array, dtype_kind

INLINE_BYTES = 1024
"""Tensors below this size stay in the model file, where shape inference and the engines' converters read them."""

_ALIGNMENT_BYTES = 64
_BITS_PER_BYTE = 8


def is_external(tensor: onnx.TensorProto) -> bool:
    """Return whether the tensor's values are in a separate file."""
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def stored_size(tensor: onnx.TensorProto) -> int:
    """Return how many bytes the tensor's values take. ONNX packs types of less than a byte, such as int4."""
    bits = math.prod(tensor.dims) * _bits_per_element(tensor.data_type)
    return math.ceil(bits / _BITS_PER_BYTE)


@functools.cache
def _bits_per_element(data_type: int) -> int:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        raise ModelError(f"a tensor has the unknown data type {data_type}: the model is damaged") from None
    kind = dtype_kind(dtype)
    if dtype.itemsize > 1 or kind == "bool":
        return dtype.itemsize * _BITS_PER_BYTE
    # NumPy gives every narrower type a whole byte, so `itemsize` cannot tell int4 from int8.
    if kind == "float":
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits)


class WeightFile:
    """An external data file that is written one tensor at a time, inside a `with` block.

    The file appears when the block ends without an error, and only if some tensor was large enough to go into it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stack = ExitStack()
        self._file: BinaryIO | None = None

    def add(self, name: str, array: Array) -> onnx.TensorProto:
        """Store an array, and return a new tensor that holds it or refers to it."""
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        needs_packing = _bits_per_element(data_type) < _BITS_PER_BYTE
        if needs_packing:
            tensor = onnx.numpy_helper.from_array(array, name)
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            tensor = onnx.TensorProto(name=name, data_type=data_type, dims=array.shape)
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.store(tensor, data)
        return tensor

    def store(self, tensor: onnx.TensorProto, data: Array) -> None:
        """Make `data`, a flat array of bytes, the values of `tensor`.

        A small tensor holds the bytes itself. Any other is changed to refer to their place in this file.
        """
        del tensor.external_data[:]
        if data.size < INLINE_BYTES:
            tensor.ClearField("data_location")
            tensor.raw_data = data.tobytes()
            return

        file = self._open_file()
        padding = -file.tell() % _ALIGNMENT_BYTES
        file.write(bytes(padding))
        tensor.external_data.add(key="location", value=self._path.name)
        tensor.external_data.add(key="offset", value=str(file.tell()))
        tensor.external_data.add(key="length", value=str(data.size))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.ClearField("raw_data")
        file.write(data.data)

    def _open_file(self) -> BinaryIO:
        """Return the file that is being written. The first call creates it."""
        if self._file is None:
            scratch = self._stack.enter_context(replacing(self._path))
            self._file = self._stack.enter_context(scratch.open("wb"))
        return self._file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
