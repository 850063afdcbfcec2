"""A deserialized TensorRT engine, which several threads can run at once."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import ArrayOrBuffer, CudaBuffer, Gpu
from ultra_infer_tensorrt.dtypes import NUMPY_NAMES
from ultra_infer_tensorrt.execution_context import ExecutionContext
from ultra_infer_tensorrt.logger import checked, tensorrt_logger
from ultra_infer_tensorrt.profiles import OptimizationProfile, ProfileRange

_PROFILE_INDEX = 0
"""Only an engine's first optimization profile is used."""


class CudaEngine:
    """TensorRT's `ICudaEngine`, with a pool that has an execution context for each concurrent call.

    The GPU must be active while it is created, used and closed.
    """

    def __init__(self, serialized: bytes, gpu: Gpu, pinned_memory: bool) -> None:
        trt = engine.module()
        self._runtime = trt.Runtime(tensorrt_logger())  # It must outlive the engine.
        self._engine = checked(
            self._runtime.deserialize_cuda_engine(serialized),
            "load the engine, which works only with the TensorRT version and the kind of GPU that built it",
        )
        self._gpu = gpu
        self._pinned_memory = pinned_memory
        self._idle_contexts: list[ExecutionContext] = []
        try:
            infos = [self._read_tensor_info(index) for index in range(self._engine.num_io_tensors)]
            self.inputs = [info for info in infos if self._engine.get_tensor_mode(info.name) == trt.TensorIOMode.INPUT]
            self.outputs = [info for info in infos if info not in self.inputs]
            self.profile = self._read_profile()
            self._idle_contexts.append(self._create_context())
        except BaseException:
            self.close()
            raise

    def run(
        self, inputs: Mapping[str, ArrayOrBuffer], outputs: Mapping[str, CudaBuffer | None]
    ) -> dict[str, NDArray[Any]]:
        """Fill the buffers in `outputs`, and return a new array for each output that has None there.

        An execution context whose run has failed is closed, not reused.
        """
        try:
            context = self._idle_contexts.pop()  # A pop is atomic, so the pool needs no lock.
        except IndexError:
            context = self._create_context()
        try:
            engine_inputs = {info.name: inputs[info.name] for info in self.inputs}
            results = context.run(engine_inputs, outputs)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                context.close_after_failure()
            raise
        self._idle_contexts.append(context)
        return results

    def close(self) -> None:
        """Free the execution contexts, then the engine, and then TensorRT's runtime, even if one step fails."""
        with contextlib.ExitStack() as stack:  # It runs its callbacks in reverse order.
            stack.callback(self._release_engine)
            while self._idle_contexts:
                stack.callback(self._idle_contexts.pop().close)

    def _release_engine(self) -> None:
        """Drop the last references to the engine and the runtime, which is how TensorRT's objects are freed."""
        self._engine = None
        self._runtime = None

    def _create_context(self) -> ExecutionContext:
        dtypes = {info.name: info.dtype for info in (*self.inputs, *self.outputs)}
        return ExecutionContext(self._engine, self._gpu, dtypes, self._pinned_memory)

    def _read_tensor_info(self, index: int) -> ui.TensorInfo:
        """Describe one input or output, or refuse it if a NumPy array cannot hold it."""
        name = self._engine.get_tensor_name(index)
        trt_dtype = self._engine.get_tensor_dtype(name).name
        if trt_dtype not in NUMPY_NAMES or self._engine.get_tensor_format(name) != engine.module().TensorFormat.LINEAR:
            raise ui.UnsupportedError(
                f"it cannot pass {name!r} in or out: that is {trt_dtype}, or not in plain C order"
            )
        return ui.TensorInfo(name, tuple(self._engine.get_tensor_shape(name)), NUMPY_NAMES[trt_dtype])

    def _read_profile(self) -> OptimizationProfile:
        """Ask the engine which shapes, and which values of shape tensors, it was built for."""
        shapes = {}
        values = {}
        for info in self.inputs:
            if not info.is_static:
                shapes[info.name] = _to_range(self._engine.get_tensor_profile_shape(info.name, _PROFILE_INDEX))
            if self._engine.is_shape_inference_io(info.name):
                # This call takes the profile's index first, whatever the names of its parameters say.
                values[info.name] = _to_range(self._engine.get_tensor_profile_values(_PROFILE_INDEX, info.name))
        return OptimizationProfile(shapes, values)


def _to_range(bounds: Sequence[Sequence[int]]) -> ProfileRange:
    """Convert TensorRT's list of the min, opt and max sizes."""
    return ProfileRange(*(tuple(sizes) for sizes in bounds))
