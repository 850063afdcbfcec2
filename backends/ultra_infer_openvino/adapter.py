"""The backend's calls."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import lower_opset
from ultra_infer_openvino import engine
from ultra_infer_openvino.buffers import Requests
from ultra_infer_openvino.compiling import compile_model
from ultra_infer_openvino.defects import DEFECTS, REVIEWED_OPSET
from ultra_infer_openvino.integers import guards
from ultra_infer_openvino.lowering import find_decoder, make_stateful
from ultra_infer_openvino.reading import describe, read_graph, read_ir
from ultra_infer_openvino.state import VariableState


class OpenVinoBackend(ui.Backend):
    formats = (".onnx", ".xml")
    thread_safe = True
    defects = DEFECTS

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        return lower_opset(graph, REVIEWED_OPSET)

    def init(self, option: ui.RuntimeOption) -> None:
        self._weights: list[NDArray[Any]] = []
        graph = option.graph() if option.model_format == ".onnx" else None
        if graph is None:
            model = read_ir(Path(str(option.model)))
            self._inputs = [describe(port) for port in model.inputs]
            self._outputs = [describe(port) for port in model.outputs]
        else:
            self._inputs, self._outputs = graph.inputs, graph.outputs
        self._guards = guards(self._inputs, graph) if option.defects == "apply" else []
        self._compile: Callable[[], Any] | None = lambda: compile_model(
            lambda: _with_shapes(read_graph(graph, self._weights) if graph else model, option), option
        )
        self._decoder = decoder = find_decoder(graph) if graph and option.device_kind == "cpu" else None
        if decoder:  # Its plain form is compiled only if someone asks for that.
            self._stateful = compile_model(
                lambda: make_stateful(read_graph(decoder.graph, self._weights), decoder.spec),
                option,
                only_logits=len(self._outputs) == len(decoder.spec.tensors) + 1,
            )
        else:
            _, self._compile = self._requests, None

    @cached_property
    def _requests(self) -> Requests:
        assert self._compile is not None
        return Requests(self._compile(), self._inputs, self._outputs, self._guards)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return self._requests.run(inputs)

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        self._requests.run_into(inputs, outputs)

    def new_state(self, spec: ui.StateSpec, slots: int) -> ui.State:
        if self._decoder is None or spec != self._decoder.spec:
            return super().new_state(spec, slots)
        return VariableState(self._stateful, self._decoder, slots, self._guards)

    def close(self) -> None:
        for name in ("_requests", "_stateful", "_compile", "_decoder", "_weights"):  # The weights must go last.
            self.__dict__.pop(name, None)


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
