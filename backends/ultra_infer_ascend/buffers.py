"""One runtime's context and stream on an NPU, and the memory there."""

from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from ultra_infer_ascend.constants import DEVICE_TO_DEVICE, DEVICE_TO_HOST, HOST_TO_DEVICE, HUGE_FIRST, ON_HOST
from ultra_infer_ascend.engine import Library


class Npu:
    """A `DeviceMemory`."""

    def __init__(self, library: Library, index: int) -> None:
        self.library, self._live = library, set[int]()
        with ExitStack() as stack:
            library.acquire(index)
            stack.callback(library.release, index)
            self._context = library.call("rt.create_context", index)
            stack.callback(library.call, "rt.destroy_context", self._context)
            self.stream = self.call("rt.create_stream")
            stack.callback(self.call, "rt.destroy_stream", self.stream)
            stack.callback(self._free_all)
            self._on_host = self.call("rt.get_run_mode") == ON_HOST
            self._stack = stack.pop_all()

    def call(self, name: str, *arguments: Any) -> Any:
        """The context is set each time: the thread may be new, or may just have used another runtime."""
        self.library.call("rt.set_context", self._context)
        return self.library.call(name, *arguments)

    def malloc(self, size: int) -> int:
        return self.adopt(self.call("rt.malloc", size, HUGE_FIRST))

    def adopt(self, address: int) -> int:
        """Takes charge of memory that ACL has allocated."""
        self._live.add(address)
        return address

    def free(self, address: int) -> None:
        if address in self._live:  # A buffer may outlive its runtime.
            self._live.remove(address)
            try:
                self.library.call("rt.set_context", self._context)
            finally:
                self.library.call("rt.free", address)

    def upload(self, address: int, data: NDArray[Any]) -> None:
        self._memcpy(address, data.ctypes.data, data.size, HOST_TO_DEVICE)

    def download(self, data: NDArray[Any], address: int) -> None:
        self._memcpy(data.ctypes.data, address, data.size, DEVICE_TO_HOST)

    def copy(self, target: int, source: int, size: int) -> None:
        self._memcpy(target, source, size, DEVICE_TO_DEVICE)

    def close(self) -> None:
        self._stack.close()

    def _memcpy(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            self.call("rt.memcpy", target, size, source, size, kind if self._on_host else DEVICE_TO_DEVICE)

    def _free_all(self) -> None:
        with ExitStack() as stack:
            for address in self._live:
                stack.callback(self.free, address)
