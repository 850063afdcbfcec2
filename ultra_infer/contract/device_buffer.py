"""A buffer for any device that can allocate, free and copy."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.tensor import Array, TensorInfo

_SMALLEST = 256
"""Even an empty tensor needs an address of its own."""


class DeviceMemory(Protocol):
    """Addresses are integers, and host memory is a flat uint8 array that is never empty. Each call is complete."""

    def malloc(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def upload(self, address: int, data: Array) -> None: ...

    def download(self, data: Array, address: int) -> None: ...


class DeviceBuffer(Buffer):
    """Grows as needed, and never shrinks. With `owner`, it is that one's memory at `address`, and keeps its shape."""

    def __init__(
        self,
        memory: DeviceMemory,
        dtype: DTypeLike,
        shape: Sequence[int] = (0,),
        address: int = 0,
        owner: object = None,
    ) -> None:
        self._closed = True
        self.memory, self.dtype, self.owner = memory, np.dtype(dtype), owner
        self._shape, self._address = tuple(shape), address
        self.capacity = 0 if owner is None else self.nbytes
        self._closed = False
        self.resize(shape)

    @classmethod
    def zeros(cls, memory: DeviceMemory, info: TensorInfo) -> Self:
        """Dynamic dimensions start empty."""
        buffer = cls(memory, info.dtype)
        buffer.write(HostBuffer.zeros(info).array)
        return buffer

    @classmethod
    def run_bound(
        cls,
        memory: DeviceMemory,
        inputs: Mapping[str, Buffer],
        outputs: Mapping[str, Buffer],
        run: Callable[[dict[str, Any], dict[str, Any]], Mapping[str, Array]],
    ) -> None:
        """An `infer_into`. `run` gets an array for each host input, and returns one for each output that is None."""

        def own(buffer: Buffer) -> Buffer:
            if not isinstance(buffer, cls) or buffer.memory is not memory:
                raise InputError(f"this {type(buffer).__name__} is another device's. Allocate it from this runtime.")
            return buffer

        values = {name: b.array if isinstance(b, HostBuffer) else own(b) for name, b in inputs.items()}
        wanted = {name: None if isinstance(b, HostBuffer) else own(b) for name, b in outputs.items()}
        for name, array in run(values, wanted).items():
            outputs[name].write(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        if self._closed:
            raise InferenceError("this buffer is closed")
        return self._address

    def resize(self, shape: Sequence[int]) -> None:
        """The contents are lost if it has to grow. If that fails, it is as it was."""
        size, old = math.prod(shape) * self.dtype.itemsize, self.address
        if self.owner is not None:
            if tuple(shape) != self._shape:
                raise InputError(f"the bound array has shape {list(self._shape)}, and must take {list(shape)}")
        elif size > self.capacity or not old:
            capacity = max(size, self.capacity * 3 // 2, _SMALLEST)  # A cache that grows by a token rarely moves.
            self._address, self.capacity = self.memory.malloc(capacity), capacity
            if old:
                self.memory.free(old)
        self._shape = tuple(shape)

    def write(self, array: Array) -> None:
        self.check_dtype(array)
        self.resize(array.shape)
        if array.size:
            self.memory.upload(self.address, np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def read(self) -> Array:
        address, array = self.address, np.empty(self._shape, self.dtype)
        if array.size:
            self.memory.download(array.reshape(-1).view(np.uint8), address)
        return array

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self.owner is None and self._address:
                self.memory.free(self._address)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()
