"""The backend's calls."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import convert_floats
from ultra_infer_ascend import converting, engine
from ultra_infer_ascend.buffers import Npu
from ultra_infer_ascend.model import Model, Value
from ultra_infer_ascend.settings import Settings

logger = logging.getLogger("ultra_infer.backends.ascend")


class AscendBackend(ui.Backend):
    formats = (".onnx", ".om")
    devices = ("npu",)

    def __init__(self) -> None:
        self._stack = ExitStack()

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        return engine.probe(option.settings("ascend", Settings))

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        return convert_floats(graph, "fp32") if option.precision == "fp32" else graph

    @classmethod
    def convert(cls, graph: ui.Graph, folder: Path, option: ui.RuntimeOption) -> Path:
        return converting.convert(graph, folder, option)

    def init(self, option: ui.RuntimeOption) -> None:
        settings = option.settings("ascend", Settings)
        if settings.runtime == "stub":
            logger.warning("%s", engine.STUB_NOTICE)
        graph = option.graph() if option.model_format == ".onnx" else None
        if graph is None and option.precision:
            raise ui.UnsupportedError("an .om file has its precision built in. Leave `precision` unset.")
        self._npu = Npu(engine.library(settings), option.device_index)
        self._stack.callback(self._npu.close)
        self._model = Model(
            self._npu, self._converted(graph, option) if graph else Path(str(option.model)), self._stack
        )
        self._inputs, self._outputs = (graph or self._model).inputs, (graph or self._model).outputs
        names = [info.name for info in self._model.outputs]
        self._places = {
            info.name: names.index(info.name) if info.name in names else i for i, info in enumerate(self._outputs)
        }
        compiled = {info.name: info.dtype for info in self._model.inputs}
        compiled |= {name: self._model.outputs[place].dtype for name, place in self._places.items()}
        for info in (*self._inputs, *self._outputs):
            if compiled.get(info.name, info.dtype) != info.dtype:
                raise ui.UnsupportedError(f"atc turned {info.name!r} from {info.dtype} into {compiled[info.name]}")

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self._run(inputs, dict.fromkeys(self._places)).values())

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        return ui.DeviceBuffer.zeros(self._npu, info)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        ui.DeviceBuffer.run_bound(self._npu, inputs, outputs, self._run)

    def close(self) -> None:
        self._stack.close()

    def _run(
        self, inputs: Mapping[str, Value], wanted: Mapping[str, ui.DeviceBuffer | None]
    ) -> dict[str, NDArray[Any]]:
        targets = {self._places[name]: target for name, target in wanted.items()}
        arrays = self._model.run([inputs[info.name] for info in self._model.inputs], targets)
        return {name: arrays[self._places[name]] for name, target in wanted.items() if target is None}

    def _converted(self, graph: ui.Graph, option: ui.RuntimeOption) -> Path:
        found = self.probe(option)
        key = [option.cache_key() | {"threads": None}, found.version, found.devices["npu"].hardware]
        folder = option.cache().folder("ascend", key, lambda new: self.convert(graph, new, option), repr(graph))
        return min(folder.glob("model*.om"))
