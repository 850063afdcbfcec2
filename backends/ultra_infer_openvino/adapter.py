"""The backend's calls."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_openvino import engine
from ultra_infer_openvino.buffers import Requests
from ultra_infer_openvino.compiling import compile_model
from ultra_infer_openvino.defects import NARROWED, check_fits
from ultra_infer_openvino.reading import describe, read_graph, read_ir


class OpenVinoBackend(ui.Backend):
    formats = (".onnx", ".xml")
    thread_safe = True

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        return engine.probe()

    def init(self, option: ui.RuntimeOption) -> None:
        if option.model_format == ".xml":
            model = read_ir(Path(str(option.model)))
            self._inputs = [describe(port) for port in model.inputs]
            self._outputs = [describe(port) for port in model.outputs]
            compiled = compile_model(lambda: _with_shapes(model, option), option)
            self._ports = {info.name: index for index, info in enumerate(self._inputs)}
        else:
            graph = option.graph()
            self._inputs, self._outputs = graph.inputs, graph.outputs
            compiled = compile_model(lambda: _with_shapes(read_graph(graph), option), option)
            names = {info.name for info in self._inputs}
            self._ports = {n: i for i, port in enumerate(compiled.inputs) for n in port.get_names() & names}
        narrowed = [info.name for info in self._inputs if info.dtype.name in NARROWED]
        self._narrowed = [] if option.defects == "ignore" else narrowed
        self._requests = Requests(compiled)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return self._requests.run(self._by_port(inputs))

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        arrays = {name: _on_host(buffer).array for name, buffer in inputs.items()}
        ports = [(i, _on_host(outputs[info.name])) for i, info in enumerate(self._outputs) if info.name in outputs]
        self._requests.run_into(self._by_port(arrays), ports)

    def _by_port(self, inputs: Mapping[str, NDArray[Any]]) -> dict[int, NDArray[Any]]:
        for name in self._narrowed:
            check_fits(name, inputs[name])
        return {port: inputs[name] for name, port in self._ports.items()}

    def close(self) -> None:
        self.__dict__.pop("_requests", None)


def _on_host(buffer: ui.Buffer) -> ui.HostBuffer:
    if not isinstance(buffer, ui.HostBuffer):
        raise ui.InputError(f"a {type(buffer).__name__} belongs to another backend. Allocate it from this runtime.")
    return buffer


def _with_shapes(model: Any, option: ui.RuntimeOption) -> Any:
    """A dimension that `shapes` fixes gets static kernels. Only an NPU gains from bounds on the others."""
    ov = engine.module()
    shapes = {
        name: ov.PartialShape(
            [
                ov.Dimension(low, high) if low == high or option.device_kind == "npu" else ov.Dimension()
                for low, high in zip(allowed.min, allowed.max, strict=True)
            ]
        )
        for name, allowed in option.shapes.items()
        if any(name in port.get_names() for port in model.inputs)
    }
    if shapes:
        model.reshape(shapes)
    return model
