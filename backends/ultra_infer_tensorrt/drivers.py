"""The CUDA driver as one small interface, served by cuda-bindings or by pycuda."""

import ctypes
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Driver(Protocol):
    """Addresses and streams are integers. The calls after `pop` need a pushed context."""

    def device_names(self) -> list[str]: ...

    def retain_context(self, index: int) -> Any:
        """The primary context, which PyTorch and others share."""

    def push(self, context: Any) -> None: ...

    def pop(self) -> None: ...

    def used_bytes(self) -> int: ...

    def malloc(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def malloc_pinned(self, size: int) -> Bytes: ...

    def free_pinned(self, data: Bytes) -> None: ...

    def create_stream(self) -> int:
        """One that waits for the default stream, where other libraries usually fill their arrays."""

    def destroy_stream(self, stream: int) -> None: ...

    def synchronize(self, stream: int | None) -> None:
        """With None, waits for the whole context."""

    def upload(self, address: int, data: Bytes, stream: int) -> None: ...

    def download(self, data: Bytes, address: int, stream: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...


class Bindings:
    def __init__(self) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._call("cuInit", 0)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *values = getattr(self._driver, name)(*arguments)
        if int(status):
            raise RuntimeError(f"{name} failed: {status.name}")
        return values[0] if len(values) == 1 else values

    def device_names(self) -> list[str]:
        devices = (self._call("cuDeviceGet", index) for index in range(self._call("cuDeviceGetCount")))
        return [self._call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode() for device in devices]

    def retain_context(self, index: int) -> Any:
        return self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))

    def push(self, context: Any) -> None:
        self._call("cuCtxPushCurrent", context)

    def pop(self) -> None:
        self._call("cuCtxPopCurrent")

    def used_bytes(self) -> int:
        free, total = self._call("cuMemGetInfo")
        return int(total - free)

    def malloc(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def malloc_pinned(self, size: int) -> Bytes:
        memory = (ctypes.c_uint8 * size).from_address(int(self._call("cuMemAllocHost", size)))
        return np.frombuffer(memoryview(memory), np.uint8)

    def free_pinned(self, data: Bytes) -> None:
        self._call("cuMemFreeHost", data.ctypes.data)

    def create_stream(self) -> int:
        return int(self._call("cuStreamCreate", 0))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def synchronize(self, stream: int | None) -> None:
        if stream is None:
            self._call("cuCtxSynchronize")
        else:
            self._call("cuStreamSynchronize", stream)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.size, stream)

    def download(self, data: Bytes, address: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.size, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, stream)


class PyCuda:
    """It frees what Python lets go of, so its objects are kept here under their numbers."""

    def __init__(self) -> None:
        from pycuda import driver

        self._driver = driver
        self._allocations: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}
        driver.init()

    def device_names(self) -> list[str]:
        return [self._driver.Device(index).name() for index in range(self._driver.Device.count())]

    def retain_context(self, index: int) -> Any:
        return self._driver.Device(index).retain_primary_context()

    def push(self, context: Any) -> None:
        context.push()

    def pop(self) -> None:
        self._driver.Context.pop()

    def used_bytes(self) -> int:
        free, total = self._driver.mem_get_info()
        return int(total - free)

    def malloc(self, size: int) -> int:
        allocation = self._driver.mem_alloc(size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    def malloc_pinned(self, size: int) -> Bytes:
        return self._driver.pagelocked_empty(size, np.uint8)  # type: ignore[no-any-return]

    def free_pinned(self, data: Bytes) -> None:
        data.base.free()  # type: ignore[union-attr]

    def create_stream(self) -> int:
        stream = self._driver.Stream()
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def destroy_stream(self, stream: int) -> None:
        del self._streams[stream]

    def synchronize(self, stream: int | None) -> None:
        (self._driver.Context if stream is None else self._streams[stream]).synchronize()

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        self._driver.memcpy_htod_async(address, data, self._streams.get(stream))

    def download(self, data: Bytes, address: int, stream: int) -> None:
        self._driver.memcpy_dtoh_async(data, address, self._streams.get(stream))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._driver.memcpy_dtod_async(target, source, size, self._streams.get(stream))
