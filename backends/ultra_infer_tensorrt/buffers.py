"""One GPU's memory, and buffers in it that other libraries can use without a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import ultra_infer as ui
from ultra_infer_tensorrt.drivers import Bytes, Driver

_DEFAULT_STREAM = 0


class Gpu:
    """A `DeviceMemory`. Its context stays retained for the life of the process."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self._context = driver.retain_context(index)

    @contextmanager
    def active(self) -> Iterator[Driver]:
        """Every CUDA and TensorRT call goes inside this, in whatever thread."""
        self.driver.push(self._context)
        try:
            yield self.driver
        finally:
            self.driver.pop()

    def malloc(self, size: int) -> int:
        with self.active() as driver:
            return driver.malloc(size)

    def free(self, address: int) -> None:
        with self.active() as driver:
            driver.free(address)

    def upload(self, address: int, data: Bytes) -> None:
        with self.active() as driver:
            driver.upload(address, data, _DEFAULT_STREAM)
            driver.synchronize(None)

    def download(self, data: Bytes, address: int) -> None:
        with self.active() as driver:
            driver.download(data, address, _DEFAULT_STREAM)
            driver.synchronize(None)


class CudaBuffer(ui.DeviceBuffer):
    @classmethod
    def borrowing(cls, gpu: Gpu, array: Any) -> "CudaBuffer":
        if (described := getattr(array, "__cuda_array_interface__", None)) is None:
            raise ui.UnsupportedError(
                f"a device array needs the CUDA array interface, which {type(array).__name__} lacks"
            )
        if hasattr(array, "__dlpack_device__") and (index := array.__dlpack_device__()[1]) != gpu.index:
            raise ui.InputError(f"the array is on GPU {index}, and the model on GPU {gpu.index}")
        dtype, shape = np.dtype(described["typestr"]), tuple(described["shape"])
        packed = np.cumprod([dtype.itemsize, *shape[:0:-1]])[::-1]
        strides = zip(shape, described.get("strides") or packed, packed, strict=False)
        if 0 not in shape and any(size > 1 and stride != wanted for size, stride, wanted in strides):
            raise ui.InputError("a device array must be C-ordered. Make a contiguous copy of it.")
        if described.get("stream"):
            with gpu.active() as driver:
                driver.synchronize(None)
        return cls(gpu, dtype, shape, described["data"][0], owner=array)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The memory moves if a later run or write makes the buffer grow."""
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False), "version": 3}


class Pinned:
    """Host memory that the GPU copies to and from without waiting. It grows, and is reused."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._data: Bytes | None = None

    def take(self, size: int) -> Bytes:
        if self._data is None or self._data.size < size:
            size_before = 0 if self._data is None else self._data.size
            self.close()
            self._data = self._driver.malloc_pinned(max(size, size_before * 3 // 2, 1))
        return self._data[:size]

    def close(self) -> None:
        data, self._data = self._data, None
        if data is not None:
            self._driver.free_pinned(data)
