"""Conversion between arrays and the raw bytes that ONNX and the engines hold.

The two differ for types of under eight bits: NumPy gives each int4 value a byte, while ONNX packs two into one.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ultra_infer.ir.tensor import Array


def pack(array: Array) -> Array:
    """Return the array's packed bytes, as a flat and writable uint8 array."""
    tensor = onnx.numpy_helper.from_array(array)
    return np.frombuffer(bytearray(tensor.raw_data), np.uint8)


def unpack(data: bytes, dtype: DTypeLike, shape: Sequence[int]) -> Array:
    """Return a new array with the values that the packed bytes hold. It shares no memory with `data`."""
    data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    tensor = onnx.TensorProto(data_type=data_type, dims=shape, raw_data=data)
    return np.array(onnx.numpy_helper.to_array(tensor))
