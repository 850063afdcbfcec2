"""Memory that holds one tensor between calls, on the host or on a device."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.ir.tensor import Array, TensorInfo


class Buffer(ABC):
    """Its dtype is fixed. Its shape is that of whatever was last written to it, by a caller or by a run."""

    dtype: np.dtype[Any]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def write(self, array: Array) -> None:
        """Copies an array in."""

    @abstractmethod
    def read(self) -> Array:
        """A copy on the host, which the caller owns."""

    @abstractmethod
    def close(self) -> None:
        """Frees the memory. A second call does nothing."""

    def check_dtype(self, array: Array) -> None:
        if array.dtype != self.dtype:
            raise InputError(f"this buffer holds {self.dtype}, got {array.dtype}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class HostBuffer(Buffer):
    """A NumPy array as a buffer. A `borrowed` one is a caller's memory, so it keeps its place and shape."""

    def __init__(self, array: Array, *, borrowed: bool = False) -> None:
        self._array: Array | None = array
        self.dtype = array.dtype
        self.borrowed = borrowed

    @classmethod
    def zeros(cls, info: TensorInfo) -> Self:
        """Dynamic dimensions start empty."""
        shape = (0,) if info.shape is None else [max(dim, 0) for dim in info.shape]
        return cls(np.zeros(shape, info.dtype))

    @property
    def array(self) -> Array:
        """The memory itself, not a copy."""
        if self._array is None:
            raise InferenceError("this buffer is closed")
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def write(self, array: Array) -> None:
        self.check_dtype(array)
        if array.shape == self.shape:
            np.copyto(self.array, array)
        else:
            self.adopt(np.array(array, order="C"))

    def adopt(self, array: Array) -> None:
        """Like `write`, for a C-ordered array that nobody else holds: takes it over where it can."""
        self.check_dtype(array)
        current = self.array
        if not self.borrowed:
            self._array = array
        elif array.shape == current.shape:
            np.copyto(current, array)
        else:
            raise InputError(f"the bound array has shape {list(self.shape)}, and the result {list(array.shape)}")

    def read(self) -> Array:
        return self.array.copy()

    def close(self) -> None:
        self._array = None

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()
