"""Runs one call on an engine: binds the inputs and outputs, executes, and fetches the results."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import ArrayOrBuffer, CudaBuffer, Gpu, PinnedMemory, to_host
from ultra_infer_tensorrt.drivers import Bytes
from ultra_infer_tensorrt.logger import checked
from ultra_infer_tensorrt.output_allocator import create_output_allocator


class ExecutionContext:
    """TensorRT's `IExecutionContext`, with a CUDA stream and memory for each input and output.

    It serves one call at a time. The GPU must be active while it is created, used and closed.
    """

    def __init__(self, trt_engine: Any, gpu: Gpu, dtypes: Mapping[str, np.dtype[Any]], pinned_memory: bool) -> None:
        """`trt_engine` is an `ICudaEngine`, and `dtypes` has the type of each of its inputs and outputs."""
        trt = engine.module()
        self._driver = gpu.driver
        self._host_tensors = {
            name for name in dtypes if trt_engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }
        """The inputs and outputs that TensorRT wants in host memory, as it does shape tensors."""
        self._output_names = [name for name in dtypes if trt_engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._device_buffers: dict[str, CudaBuffer] = {}
        """Memory for each tensor, which is used where the caller brings no buffer on the GPU."""
        self._pinned: dict[str, PinnedMemory] = {}
        """Staging memory for each tensor. This stays empty if pinned memory is switched off."""
        self._host_arrays: dict[str, NDArray[Any]] = {}
        """Each tensor's latest array on the host, kept alive because TensorRT or a queued copy has its address."""
        self._allocators: dict[str, Any] = {}
        """An allocator for each output whose size depends on the data."""

        with ExitStack() as stack:
            self._stream = self._driver.create_stream()
            stack.callback(self._driver.destroy_stream, self._stream)
            for name, dtype in dtypes.items():
                self._device_buffers[name] = stack.enter_context(CudaBuffer(gpu, dtype))
            if pinned_memory:
                for name in dtypes:
                    self._pinned[name] = PinnedMemory(self._driver)
                    stack.callback(self._pinned[name].close)
            self._context = checked(trt_engine.create_execution_context(), "create an execution context")
            stack.callback(delattr, self, "_context")  # TensorRT frees an object when its last reference goes.
            self._resources = stack.pop_all()

    def run(
        self, inputs: Mapping[str, ArrayOrBuffer], outputs: Mapping[str, CudaBuffer | None]
    ) -> dict[str, NDArray[Any]]:
        """Fill the buffers in `outputs`, and return a new array for each output that has None there."""
        for name, value in inputs.items():
            self._bind_input(name, value)
        unresolved_tensors = self._context.infer_shapes()
        checked(not unresolved_tensors, "work out the shapes")
        bound_buffers = {name: self._bind_output(name, outputs.get(name)) for name in self._output_names}

        succeeded = self._context.execute_async_v3(self._stream)
        for name, allocator in self._allocators.items():
            allocator.finish(succeeded)
            bound_buffers[name] = self._device_buffers[name]
        checked(succeeded, "run")

        return self._fetch_outputs(bound_buffers, outputs)

    def close_after_failure(self) -> None:
        """Wait for any copies that a failed run has left under way, and then free everything."""
        with self._resources:
            self._driver.synchronize(self._stream)

    def close(self) -> None:
        """Free the context, the memory and the stream."""
        self._resources.close()

    def _bind_input(self, name: str, value: ArrayOrBuffer) -> None:
        checked(self._context.set_input_shape(name, value.shape), f"take {name!r} in shape {list(value.shape)}")
        self._set_address(name, self._stage_input(name, value))

    def _stage_input(self, name: str, value: ArrayOrBuffer) -> int:
        """Return the address at which the engine will find an input, and start copying it there if need be."""
        if name in self._host_tensors:
            self._host_arrays[name] = np.array(to_host(value), order="C")
            return int(self._host_arrays[name].ctypes.data)
        if isinstance(value, CudaBuffer) and value.nbytes:
            return value.address

        # An empty tensor comes here too. It needs an address, which another library's empty array may lack.
        buffer = self._device_buffers[name]
        buffer.resize(value.shape)
        if isinstance(value, np.ndarray) and value.size:
            staging = self._staging_array(name, buffer)
            np.copyto(staging, value)
            self._driver.upload(buffer.address, _as_bytes(staging), self._stream)
        return buffer.address

    def _bind_output(self, name: str, target: CudaBuffer | None) -> CudaBuffer | None:
        """Tell the context where to write an output. Return that buffer, or None if the output goes to the host.

        The engine writes straight into `target`, the caller's buffer, where it can.
        """
        shape = tuple(self._context.get_tensor_shape(name))
        buffer = self._device_buffers[name]
        if -1 in shape and name not in self._allocators:
            allocator = create_output_allocator(buffer)
            checked(self._context.set_output_allocator(name, allocator), f"take an allocator for {name!r}")
            self._allocators[name] = allocator

        if name in self._host_tensors:
            self._host_arrays[name] = np.empty(shape, buffer.dtype)
            self._set_address(name, self._host_arrays[name].ctypes.data)
            return None

        if name not in self._allocators:  # An allocator sizes its buffer during the run.
            if target is not None and 0 not in shape:
                buffer = target
            buffer.resize(shape)
        self._set_address(name, buffer.address)
        return buffer

    def _fetch_outputs(
        self, bound_buffers: Mapping[str, CudaBuffer | None], outputs: Mapping[str, CudaBuffer | None]
    ) -> dict[str, NDArray[Any]]:
        """Bring each output from where the engine wrote it to where the caller wants it, and wait for that."""
        on_host = {}
        for name, target in outputs.items():
            source = bound_buffers[name]
            if source is None:
                on_host[name] = self._host_arrays[name]
            elif target is None:
                on_host[name] = self._start_download(name, source)
            elif source is not target:
                self._start_device_copy(target, source)
        self._driver.synchronize(self._stream)

        results = {}
        for name, array in on_host.items():
            target = outputs[name]
            if target is not None:
                target.write(array)
            elif self._pinned or name in self._host_tensors:
                results[name] = array.copy()  # This memory stays with the context.
            else:
                results[name] = array
        return results

    def _start_download(self, name: str, source: CudaBuffer) -> NDArray[Any]:
        """Return the array that will hold the output once the stream has been synchronized."""
        staging = self._staging_array(name, source)
        if source.nbytes:
            self._driver.download(_as_bytes(staging), source.address, self._stream)
        return staging

    def _start_device_copy(self, target: CudaBuffer, source: CudaBuffer) -> None:
        target.resize(source.shape)
        if source.nbytes:
            self._driver.copy(target.address, source.address, source.nbytes, self._stream)

    def _staging_array(self, name: str, buffer: CudaBuffer) -> NDArray[Any]:
        """Return a host array with the buffer's shape and type, for a copy to or from it."""
        if self._pinned:
            memory = self._pinned[name].reserve(buffer.nbytes)
            array = memory.view(buffer.dtype).reshape(buffer.shape)
        else:
            array = np.empty(buffer.shape, buffer.dtype)
        self._host_arrays[name] = array
        return array

    def _set_address(self, name: str, address: int) -> None:
        checked(self._context.set_tensor_address(name, address), f"bind {name!r}")


def _as_bytes(array: NDArray[Any]) -> Bytes:
    """Return a flat view of the bytes of a C-ordered array."""
    return array.reshape(-1).view(np.uint8)
