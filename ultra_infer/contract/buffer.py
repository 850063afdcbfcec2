"""`Buffer`, the memory that holds one tensor between calls, and its implementation for host memory."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.ir.tensor import Array, TensorInfo


class Buffer(ABC):
    """Memory for one tensor, on the host or on a device. As a context manager, it is closed when the block ends.

    The element type is fixed. The shape is that of whatever a caller or a run last wrote to the buffer.
    """

    dtype: np.dtype[Any]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that the buffer holds now."""

    @abstractmethod
    def write(self, array: Array) -> None:
        """Copy an array into the buffer."""

    @abstractmethod
    def read(self) -> Array:
        """Return a copy of the tensor in host memory, which the caller owns."""

    @abstractmethod
    def close(self) -> None:
        """Free the memory. A second call does nothing."""

    def check_dtype(self, array: Array) -> None:
        """Raise `InputError` unless the array has the buffer's element type."""
        if array.dtype != self.dtype:
            raise InputError(f"this buffer holds {self.dtype}, got {array.dtype}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class HostBuffer(Buffer):
    """A buffer that is a NumPy array.

    With `borrowed=True` the array is a caller's, who expects results to appear in it. Such a buffer is always written
    in place, and cannot change its shape.
    """

    def __init__(self, array: Array, *, borrowed: bool = False) -> None:
        self._array: Array | None = array
        self.dtype = array.dtype
        self.borrowed = borrowed

    @classmethod
    def zeros(cls, info: TensorInfo) -> Self:
        """Return a buffer of zeros for a tensor. A dynamic dimension has size 0, and an unknown rank gives [0]."""
        if info.shape is None:
            return cls(np.zeros(0, info.dtype))
        shape = [max(size, 0) for size in info.shape]
        return cls(np.zeros(shape, info.dtype))

    @property
    def array(self) -> Array:
        """The buffer's memory itself, not a copy of it."""
        if self._array is None:
            raise InferenceError("this buffer is closed")
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.array.shape

    def write(self, array: Array) -> None:
        """Copy an array into the buffer, in place if the shapes are equal."""
        self.check_dtype(array)
        if array.shape == self.shape:
            np.copyto(self.array, array)
        else:
            self.adopt(np.array(array, order="C"))

    def adopt(self, array: Array) -> None:
        """Make an array the buffer's contents, without a copy unless the buffer is borrowed.

        The array must be C-ordered, and the caller must not use it afterwards.
        """
        self.check_dtype(array)
        current_array = self.array  # This raises if the buffer is closed.
        if not self.borrowed:
            self._array = array
        elif array.shape == current_array.shape:
            np.copyto(current_array, array)
        else:
            raise InputError(f"the bound array has shape {list(self.shape)}, and the result {list(array.shape)}")

    def read(self) -> Array:
        """Return a copy of the array."""
        return self.array.copy()

    def close(self) -> None:
        """Drop the reference to the array."""
        self._array = None

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def host_array(buffer: Buffer) -> Array:
    """Return a buffer's tensor in host memory: the array of a `HostBuffer` itself, or a copy from a device."""
    if isinstance(buffer, HostBuffer):
        return buffer.array
    return buffer.read()
