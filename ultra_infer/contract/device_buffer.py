"""`DeviceBuffer`, a ready-made `Buffer` for any device that can allocate, free and copy memory."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.tensor import Array, TensorInfo

_MIN_ALLOCATION_BYTES = 256
"""Nothing smaller is allocated, because even an empty tensor needs an address of its own."""


class DeviceMemory(Protocol):
    """The four calls that a backend provides for its device. Each has finished its work when it returns.

    An address on the device is an integer. Host memory is a flat uint8 array, which is never empty.
    """

    def malloc(self, size: int) -> int:
        """Allocate `size` bytes on the device, and return their address."""

    def free(self, address: int) -> None:
        """Free memory that `malloc` has returned."""

    def upload(self, address: int, data: Array) -> None:
        """Copy `data` from the host to the device."""

    def download(self, data: Array, address: int) -> None:
        """Fill `data` on the host from the device."""


class DeviceBuffer(Buffer):
    """A tensor in a device's memory.

    By default the buffer allocates its memory, which grows as needed and never shrinks. With `owner`, it is a view of
    that object's memory at `address`. It then keeps the owner alive, frees nothing, and cannot change its shape.
    """

    def __init__(
        self,
        memory: DeviceMemory,
        dtype: DTypeLike,
        shape: Sequence[int] = (0,),
        address: int = 0,
        owner: object = None,
    ) -> None:
        self._closed = True  # `__del__` runs even if one of the next lines raises, and must then free nothing.
        self.memory = memory
        self.dtype = np.dtype(dtype)
        self.owner = owner
        self._shape = tuple(shape)
        self._address = address
        self.capacity = 0 if owner is None else self.nbytes
        """How many bytes the memory at `address` can hold."""
        self._closed = False
        self.resize(shape)

    @classmethod
    def zeros(cls, memory: DeviceMemory, info: TensorInfo) -> Self:
        """Return a buffer of zeros for a tensor. A dynamic dimension has size 0."""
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
        """Implement `Backend.infer_into` for a mix of host buffers and buffers in `memory`.

        `run` is called with two dicts by name. The first has each input, as a NumPy array or a device buffer. The
        second has each output, as a device buffer to fill, or as None where the caller wants it on the host. `run`
        returns an array for each of those, which is then copied into the caller's host buffer.
        """

        def check_on_this_device(buffer: Buffer) -> Buffer:
            if not isinstance(buffer, cls) or buffer.memory is not memory:
                raise InputError(f"this {type(buffer).__name__} is another device's. Allocate it from this runtime.")
            return buffer

        sources: dict[str, Array | Buffer] = {}
        for name, buffer in inputs.items():
            sources[name] = buffer.array if isinstance(buffer, HostBuffer) else check_on_this_device(buffer)
        targets: dict[str, Buffer | None] = {}
        for name, buffer in outputs.items():
            targets[name] = None if isinstance(buffer, HostBuffer) else check_on_this_device(buffer)

        host_results = run(sources, targets)
        for name, array in host_results.items():
            outputs[name].write(array)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that the buffer holds now."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The size of that tensor in bytes, which may be less than `capacity`."""
        return math.prod(self._shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        """Where the tensor is on the device. The address changes when the buffer grows."""
        if self._closed:
            raise InferenceError("this buffer is closed")
        return self._address

    def resize(self, shape: Sequence[int]) -> None:
        """Give the buffer a new shape.

        The contents are lost if the buffer has to grow. If the allocation fails, the buffer stays as it was.
        """
        needed_bytes = math.prod(shape) * self.dtype.itemsize
        is_allocated = bool(self.address)  # This raises if the buffer is closed.
        if self.owner is not None:
            if tuple(shape) != self._shape:
                raise InputError(f"the bound array has shape {list(self._shape)}, and must take {list(shape)}")
        elif needed_bytes > self.capacity or not is_allocated:
            self._reallocate(needed_bytes)
        self._shape = tuple(shape)

    def write(self, array: Array) -> None:
        """Upload an array. The buffer takes its shape."""
        self.check_dtype(array)
        self.resize(array.shape)
        if array.size:
            self.memory.upload(self.address, _as_bytes(np.ascontiguousarray(array)))

    def read(self) -> Array:
        """Download the tensor into a new array."""
        address = self.address  # This raises if the buffer is closed, even where the tensor is empty.
        array = np.empty(self._shape, self.dtype)
        if array.size:
            self.memory.download(_as_bytes(array), address)
        return array

    def close(self) -> None:
        """Free the memory, unless it belongs to an `owner`. A second call does nothing."""
        if self._closed:
            return
        self._closed = True
        if self.owner is None and self._address:
            self.memory.free(self._address)

    def _reallocate(self, needed_bytes: int) -> None:
        """Replace the memory by a larger block. The old block is freed only once the new one exists."""
        # The capacity grows by at least half, so a KV cache that gains one token at a time rarely moves.
        capacity = max(needed_bytes, self.capacity * 3 // 2, _MIN_ALLOCATION_BYTES)
        old_address = self._address
        self._address = self.memory.malloc(capacity)
        self.capacity = capacity
        if old_address:
            self.memory.free(old_address)

    def __del__(self) -> None:
        # The device may already be gone, as it is while the interpreter shuts down.
        with contextlib.suppress(Exception):
            self.close()


def _as_bytes(contiguous_array: Array) -> Array:
    """Return a flat uint8 view of the array's memory."""
    return contiguous_array.reshape(-1).view(np.uint8)
