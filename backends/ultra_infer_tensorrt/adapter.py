"""The `Backend` that runs a model on TensorRT."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_tensorrt import engine, lowering
from ultra_infer_tensorrt.buffers import ArrayOrBuffer, CudaBuffer, to_host
from ultra_infer_tensorrt.cuda_engine import CudaEngine
from ultra_infer_tensorrt.defects import DEFECTS
from ultra_infer_tensorrt.engine_loader import EngineLoader
from ultra_infer_tensorrt.profiles import SizesByInput, out_of_range_error
from ultra_infer_tensorrt.settings import TensorRtSettings


class TensorRtBackend(ui.Backend):
    """Runs an ONNX graph, or an engine that was serialized earlier, on an NVIDIA GPU.

    An engine takes only the range of shapes that it was built for. When an input falls outside that range, the
    engine is replaced by a wider one, unless the user set the range or there is no graph to build from.
    """

    formats = (".onnx", ".engine", ".plan", ".trt")
    devices = ("gpu",)
    thread_safe = True
    defects = DEFECTS

    def __init__(self) -> None:
        self._cuda_engine: CudaEngine | None = None
        """This stays None while the build waits for the first input."""
        self._loader: EngineLoader | None = None
        """This stays None for a serialized engine, which cannot be rebuilt."""
        self._running_calls = 0
        self._call_finished = threading.Condition()
        """Its lock guards `_cuda_engine` and `_running_calls`."""

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        """Look for TensorRT, the NVIDIA driver and a GPU."""
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        """Return the graph in the precision that the option asks for."""
        return lowering.lower(graph, option)

    def init(self, option: ui.RuntimeOption) -> None:
        """Load or build the engine. If the range of its inputs is not known yet, the first call builds it."""
        settings = option.settings("tensorrt", TensorRtSettings)
        self._gpu = engine.gpu(option.device_index)
        with self._gpu.active():
            if option.model_format == ".onnx":
                self._load_graph(option, settings)
            else:
                self._load_serialized_engine(option, settings)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run on host arrays, and return every output as a new array."""
        no_buffers = {info.name: None for info in self._outputs}
        return list(self._run(inputs, no_buffers).values())

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        """Return a zeroed buffer in the GPU's memory."""
        return CudaBuffer.zeros(self._gpu, info)

    def borrow(self, array: Any) -> ui.Buffer:
        """Wrap another library's CUDA array as a buffer, with no copy."""
        return CudaBuffer.from_cuda_array(self._gpu, array)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        """Run on buffers. Data that is on the GPU stays there."""
        CudaBuffer.run_bound(self._gpu, inputs, outputs, self._run)

    @classmethod
    def device_memory(cls, option: ui.RuntimeOption) -> int:
        """Return the bytes that all processes have in use on the option's GPU."""
        with engine.gpu(option.device_index).active() as driver:
            return driver.used_bytes()

    def close(self) -> None:
        """Free the engine, with its execution contexts and their memory."""
        cuda_engine = self._cuda_engine
        self._cuda_engine = None
        self._loader = None
        if cuda_engine is not None:
            with self._gpu.active():
                cuda_engine.close()

    def _load_graph(self, option: ui.RuntimeOption, settings: TensorRtSettings) -> None:
        graph = option.graph()
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._loader = EngineLoader(option, settings, self._gpu)
        self._cuda_engine = self._loader.load_or_build()

    def _load_serialized_engine(self, option: ui.RuntimeOption, settings: TensorRtSettings) -> None:
        if option.precision:
            raise ui.UnsupportedError("a serialized engine has its precision built in. Leave `precision` unset.")
        serialized = Path(str(option.model)).read_bytes()
        self._cuda_engine = CudaEngine(serialized, self._gpu, settings.pinned_memory)
        self._inputs = self._cuda_engine.inputs
        self._outputs = self._cuda_engine.outputs

    def _run(
        self, inputs: Mapping[str, ArrayOrBuffer], outputs: Mapping[str, CudaBuffer | None]
    ) -> dict[str, NDArray[Any]]:
        """Fill the buffers in `outputs`, and return a new array for each output that has None there."""
        with self._reserve_engine(inputs) as cuda_engine:
            return cuda_engine.run(inputs, outputs)

    @contextlib.contextmanager
    def _reserve_engine(self, inputs: Mapping[str, ArrayOrBuffer]) -> Iterator[CudaEngine]:
        """Yield an engine that takes these inputs. No other thread replaces it until the block ends."""
        with self._gpu.active():
            with self._call_finished:
                cuda_engine = self._wait_for_engine(inputs)
                self._running_calls += 1
            try:
                yield cuda_engine
            finally:
                with self._call_finished:
                    self._running_calls -= 1
                    self._call_finished.notify_all()

    def _wait_for_engine(self, inputs: Mapping[str, ArrayOrBuffer]) -> CudaEngine:
        """Return an engine that takes these inputs. If it must be built, wait until no call uses the old one."""
        shapes = {name: value.shape for name, value in inputs.items()}
        while True:
            cuda_engine = self._cuda_engine
            if cuda_engine is not None and not self._needs_rebuild(cuda_engine, inputs, shapes):
                return cuda_engine
            if self._running_calls:
                self._call_finished.wait()
            else:
                self._rebuild(inputs, shapes)

    def _needs_rebuild(
        self, cuda_engine: CudaEngine, inputs: Mapping[str, ArrayOrBuffer], shapes: SizesByInput
    ) -> bool:
        """Say whether an input lies outside the engine's profile. Raise if that profile cannot be widened."""
        profile = cuda_engine.profile
        mismatch = profile.describe_mismatch(shapes, _read_shape_tensors(inputs, profile.values))
        if mismatch is None:
            return False
        if self._loader is None or self._loader.user_profile.describe_mismatch(shapes, {}):
            raise out_of_range_error(mismatch)
        return True

    def _rebuild(self, inputs: Mapping[str, ArrayOrBuffer], shapes: SizesByInput) -> None:
        """Replace the engine with one that takes these inputs. If the build fails, the old engine stays."""
        assert self._loader is not None
        previous = self._cuda_engine
        self._cuda_engine = self._loader.build_for_inputs(shapes, functools.partial(_read_shape_tensors, inputs))
        if previous is not None:
            previous.close()


def _read_shape_tensors(inputs: Mapping[str, ArrayOrBuffer], names: Iterable[str]) -> SizesByInput:
    """Return the values of the named inputs, which hold sizes, as tuples of integers."""
    values = {}
    for name in names:
        array = to_host(inputs[name])
        values[name] = tuple(int(size) for size in array.flat)
    return values
