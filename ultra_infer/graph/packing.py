"""Arrays as the bytes that ONNX and the engines hold, where values of under eight bits share a byte."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ultra_infer.ir.tensor import Array


def pack(array: Array) -> Array:
    """A flat, writable uint8 array."""
    return np.frombuffer(bytearray(onnx.numpy_helper.from_array(array).raw_data), np.uint8)


def unpack(data: bytes, dtype: DTypeLike, shape: Sequence[int]) -> Array:
    """A new array."""
    data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return np.array(onnx.numpy_helper.to_array(onnx.TensorProto(data_type=data_type, dims=shape, raw_data=data)))
