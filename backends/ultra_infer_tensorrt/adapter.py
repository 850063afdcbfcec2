"""The backend's calls."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import convert_floats
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import CudaBuffer
from ultra_infer_tensorrt.building import Settings
from ultra_infer_tensorrt.defects import DEFECTS
from ultra_infer_tensorrt.lanes import Value
from ultra_infer_tensorrt.profiles import Sizes
from ultra_infer_tensorrt.program import Program
from ultra_infer_tensorrt.supply import Supply


class TensorRtBackend(ui.Backend):
    formats = (".onnx", ".engine", ".plan", ".trt")
    devices = ("gpu",)
    thread_safe = True
    defects = DEFECTS

    def __init__(self) -> None:
        self._program: Program | None = None
        self._supply: Supply | None = None
        self._calls = 0
        self._turn = threading.Condition()

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        return convert_floats(graph, option.precision) if option.precision in ("fp32", "fp16", "bf16") else graph

    def init(self, option: ui.RuntimeOption) -> None:
        settings, self._gpu = option.settings("tensorrt", Settings), engine.gpu(option.device_index)
        with self._gpu.active():
            if option.model_format == ".onnx":
                self._inputs, self._outputs = option.graph().inputs, option.graph().outputs
                self._supply = Supply(option, settings, self._gpu)
                self._program = self._supply.first()
            elif option.precision:
                raise ui.UnsupportedError("a serialized engine has its precision built in. Leave `precision` unset.")
            else:
                self._program = Program(Path(str(option.model)).read_bytes(), self._gpu, settings.pinned_memory)
                self._inputs, self._outputs = self._program.inputs, self._program.outputs

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self._run(inputs, {info.name: None for info in self._outputs}).values())

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        return CudaBuffer.zeros(self._gpu, info)

    def borrow(self, array: Any) -> ui.Buffer:
        return CudaBuffer.borrowing(self._gpu, array)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        CudaBuffer.run_bound(self._gpu, inputs, outputs, self._run)

    @classmethod
    def device_memory(cls, option: ui.RuntimeOption) -> int:
        with engine.gpu(option.device_index).active() as driver:
            return driver.used_bytes()

    def close(self) -> None:
        program, self._program, self._supply = self._program, None, None
        if program:
            with self._gpu.active():
                program.close()

    def _run(self, inputs: Mapping[str, Value], wanted: Mapping[str, CudaBuffer | None]) -> dict[str, NDArray[Any]]:
        with self._running(inputs) as program:
            return program.run(inputs, wanted)

    @contextlib.contextmanager
    def _running(self, inputs: Mapping[str, Value]) -> Iterator[Program]:
        """A program whose profile holds the inputs. One is replaced only while no call is using it."""
        shapes = {name: value.shape for name, value in inputs.items()}
        with self._gpu.active():
            with self._turn:
                while (program := self._fitting(inputs, shapes)) is None:
                    if self._calls:
                        self._turn.wait()
                    else:
                        self._replace(inputs, shapes)
                self._calls += 1
            try:
                yield program
            finally:
                with self._turn:
                    self._calls -= 1
                    self._turn.notify_all()

    def _fitting(self, inputs: Mapping[str, Value], shapes: Sizes) -> Program | None:
        if self._program is None:
            return None
        miss = self._program.profile.miss(shapes, _values(inputs, self._program.profile.values))
        if miss and (self._supply is None or self._supply.fixed.miss(shapes, {})):
            raise ui.InputError(f"{miss}. Build it for a wider range, with `shapes`.")
        return None if miss else self._program

    def _replace(self, inputs: Mapping[str, Value], shapes: Sizes) -> None:
        assert self._supply is not None
        old, self._program = self._program, self._supply.holding(shapes, lambda names: _values(inputs, names))
        if old:
            old.close()


def _values(inputs: Mapping[str, Value], names: Iterable[str]) -> Sizes:
    arrays = {name: value.read() if isinstance(value := inputs[name], CudaBuffer) else value for name in names}
    return {name: tuple(map(int, array.flat)) for name, array in arrays.items()}
