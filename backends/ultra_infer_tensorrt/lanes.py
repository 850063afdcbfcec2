"""What one call at a time needs to run an engine: a context, a stream, and memory for each tensor."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import CudaBuffer, Gpu, Pinned
from ultra_infer_tensorrt.engine import checked

Value = NDArray[Any] | CudaBuffer


class Lane:
    """Make it, use it and close it with the GPU active."""

    def __init__(self, program: Any, gpu: Gpu, dtypes: Mapping[str, np.dtype[Any]], pinned: bool) -> None:
        trt, self._driver = engine.module(), gpu.driver
        self._on_host = {name for name in dtypes if program.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._outputs = [name for name in dtypes if program.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._allocators: dict[str, Any] = {}
        self._host: dict[str, NDArray[Any]] = {}
        with ExitStack() as stack:
            self._stream = self._driver.create_stream()
            stack.callback(self._driver.destroy_stream, self._stream)
            self._own = {name: stack.enter_context(CudaBuffer(gpu, dtype)) for name, dtype in dtypes.items()}
            self._staging = {name: Pinned(self._driver) for name in dtypes} if pinned else {}
            for staging in self._staging.values():
                stack.callback(staging.close)
            self._context = checked(program.create_execution_context(), "create an execution context")
            stack.callback(delattr, self, "_context")
            self._stack = stack.pop_all()

    def run(self, inputs: Mapping[str, Value], wanted: Mapping[str, CudaBuffer | None]) -> dict[str, NDArray[Any]]:
        """Fills the buffers in `wanted`, and returns a new array for each None."""
        for name, value in inputs.items():
            checked(self._context.set_input_shape(name, value.shape), f"take {name!r} in shape {list(value.shape)}")
            checked(self._context.set_tensor_address(name, self._send(name, value)), f"bind {name!r}")
        checked(not self._context.infer_shapes(), "work out the shapes")
        placed = {name: self._place(name, wanted.get(name)) for name in self._outputs}
        succeeded = self._context.execute_async_v3(self._stream)
        for name, allocator in self._allocators.items():
            allocator.finish(succeeded)
            placed[name] = self._own[name]
        checked(succeeded, "run")
        arriving = {name: self._fetch(name, placed[name], target) for name, target in wanted.items()}
        self._driver.synchronize(self._stream)
        results = {}
        for name, array in arriving.items():
            if array is not None and (target := wanted[name]):
                target.write(array)
            elif array is not None:
                results[name] = array.copy() if self._staging or name in self._on_host else array
        return results

    def abandon(self) -> None:
        """Closes after a run that failed, and may have left copies under way."""
        with self._stack:
            self._driver.synchronize(self._stream)

    def close(self) -> None:
        self._stack.close()

    def _send(self, name: str, value: Value) -> int:
        if name in self._on_host:
            self._host[name] = np.array(value.read() if isinstance(value, CudaBuffer) else value, order="C")
            return int(self._host[name].ctypes.data)
        if isinstance(value, CudaBuffer) and value.nbytes:
            return value.address
        own = self._own[name]
        own.resize(value.shape)
        if isinstance(value, np.ndarray) and value.size:
            self._host[name] = self._landing(name, own)
            np.copyto(self._host[name], value)
            self._driver.upload(own.address, self._host[name].reshape(-1).view(np.uint8), self._stream)
        return own.address

    def _place(self, name: str, target: CudaBuffer | None) -> CudaBuffer | None:
        """Tells the context where an output goes. None is the host."""
        shape, own = tuple(self._context.get_tensor_shape(name)), self._own[name]
        if -1 in shape and name not in self._allocators:
            allocator = _allocator(own)
            checked(self._context.set_output_allocator(name, allocator), f"take an allocator for {name!r}")
            self._allocators[name] = allocator
        if name in self._on_host:
            self._host[name] = np.empty(shape, own.dtype)
            checked(self._context.set_tensor_address(name, self._host[name].ctypes.data), f"bind {name!r}")
            return None
        place = own if target is None or name in self._allocators or 0 in shape else target
        if name not in self._allocators:
            place.resize(shape)
        checked(self._context.set_tensor_address(name, place.address), f"bind {name!r}")
        return place

    def _fetch(self, name: str, place: CudaBuffer | None, target: CudaBuffer | None) -> NDArray[Any] | None:
        """Starts the copy of an output. Returns where it will be on the host, if it goes there."""
        if place is None:
            return self._host[name]
        if target is None:
            self._host[name] = self._landing(name, place)
            if place.nbytes:
                self._driver.download(self._host[name].reshape(-1).view(np.uint8), place.address, self._stream)
            return self._host[name]
        if place is not target:
            target.resize(place.shape)
            if place.nbytes:
                self._driver.copy(target.address, place.address, place.nbytes, self._stream)
        return None

    def _landing(self, name: str, like: ui.DeviceBuffer) -> NDArray[Any]:
        if not self._staging:
            return np.empty(like.shape, like.dtype)
        return self._staging[name].take(like.nbytes).view(like.dtype).reshape(like.shape)


def _allocator(buffer: CudaBuffer) -> Any:
    """For an output whose size depends on the data. An exception must not pass through TensorRT, so it waits."""
    trt = engine.module()

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self._error: Exception | None = None
            self._shape: tuple[int, ...] = ()

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            try:
                buffer.resize((-(-size // buffer.dtype.itemsize),))
            except Exception as error:
                self._error = error
                return 0
            return buffer.address

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return self.reallocate_output_async(name, memory, size, alignment, 0)

        def notify_shape(self, name: str, shape: Any) -> None:
            self._shape = tuple(shape)

        def finish(self, succeeded: bool) -> None:
            if self._error:
                raise self._error
            if succeeded:
                buffer.resize(self._shape)

    return Allocator()
