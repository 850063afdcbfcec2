"""A deserialized engine, with a lane for each concurrent call."""

import contextlib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import CudaBuffer, Gpu
from ultra_infer_tensorrt.dtypes import DTYPES
from ultra_infer_tensorrt.lanes import Lane, Value
from ultra_infer_tensorrt.profiles import Profile, Range

_RUNS_ONLY_WHERE_BUILT = "load the engine, which works only with the TensorRT version and the kind of GPU that built it"


class Program:
    """Make it, use it and close it with the GPU active."""

    def __init__(self, plan: bytes, gpu: Gpu, pinned: bool) -> None:
        trt = engine.module()
        self._runtime = trt.Runtime(engine.listener())  # It must outlive the engine.
        self._engine = engine.checked(self._runtime.deserialize_cuda_engine(plan), _RUNS_ONLY_WHERE_BUILT)
        self._gpu, self._pinned = gpu, pinned
        self._idle: list[Lane] = []
        try:
            infos = [self._describe(self._engine.get_tensor_name(i)) for i in range(self._engine.num_io_tensors)]
            self.inputs = [info for info in infos if self._engine.get_tensor_mode(info.name) == trt.TensorIOMode.INPUT]
            self.outputs = [info for info in infos if info not in self.inputs]
            self.profile = self._read_profile()
            self._idle.append(self._new_lane())
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Mapping[str, Value], wanted: Mapping[str, CudaBuffer | None]) -> dict[str, NDArray[Any]]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = self._new_lane()
        try:
            results = lane.run({info.name: inputs[info.name] for info in self.inputs}, wanted)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                lane.abandon()
            raise
        self._idle.append(lane)
        return results

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for name in ("_runtime", "_engine"):
                stack.callback(self.__dict__.pop, name, None)
            while self._idle:
                stack.callback(self._idle.pop().close)

    def _new_lane(self) -> Lane:
        dtypes = {info.name: info.dtype for info in (*self.inputs, *self.outputs)}
        return Lane(self._engine, self._gpu, dtypes, self._pinned)

    def _describe(self, name: str) -> ui.TensorInfo:
        kind = self._engine.get_tensor_dtype(name).name
        dtype = next((ours for ours, theirs in DTYPES.items() if theirs == kind), None)
        if dtype is None or self._engine.get_tensor_format(name) != engine.module().TensorFormat.LINEAR:
            raise ui.UnsupportedError(f"it cannot pass {name!r} in or out: that is {kind}, or not in plain C order")
        return ui.TensorInfo(name, tuple(self._engine.get_tensor_shape(name)), dtype)

    def _read_profile(self) -> Profile:
        shapes, values = {}, {}
        for info in self.inputs:
            if not info.is_static:
                shapes[info.name] = Range(*map(tuple, self._engine.get_tensor_profile_shape(info.name, 0)))
            if self._engine.is_shape_inference_io(info.name):
                # This one takes the index first, whatever its parameters' names say.
                values[info.name] = Range(*map(tuple, self._engine.get_tensor_profile_values(0, info.name)))
        return Profile(shapes, values)
