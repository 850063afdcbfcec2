"""`OpenVinoBackend` implements the backend contract on OpenVINO. The modules beside this one do the work."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import lower_opset
from ultra_infer_openvino import engine, npu
from ultra_infer_openvino.buffers import RequestPool
from ultra_infer_openvino.chunk_reader import ChunkReader
from ultra_infer_openvino.compiler import compile_model
from ultra_infer_openvino.control_flow import hide_outputs_from_subgraphs
from ultra_infer_openvino.defects import DEFECTS, REVIEWED_OPSET
from ultra_infer_openvino.integer_checks import checks_for_inputs
from ultra_infer_openvino.lowering import find_fusable_decoder, make_stateful, simplify_attention
from ultra_infer_openvino.paged_attention import find_paged_decoder, make_paged
from ultra_infer_openvino.paged_state import PagedState
from ultra_infer_openvino.reader import apply_shape_ranges, port_info, read_graph, read_ir
from ultra_infer_openvino.row_by_row import RowByRow
from ultra_infer_openvino.settings import OpenVinoSettings
from ultra_infer_openvino.state import VariableState

logger = logging.getLogger("ultra_infer.backends.openvino")


class OpenVinoBackend(ui.Backend):
    """Runs one model on OpenVINO, from ONNX or from OpenVINO's own IR format (`.xml`).

    Most models are compiled once. A decoder on the CPU has up to two forms: a fused one, which extends its KV cache
    in place and serves `new_state`, and the plain one, which is compiled only if `infer` is called.
    """

    formats = (".onnx", ".xml")
    thread_safe = True
    defects = DEFECTS
    judge_rank = 30  # Its optimiser cannot be switched off, so it is asked last.
    input_errors = (
        r"shape_inference/|Shape inference input shapes|new dims are undefined",
        r"out of (bounds|range)|exceeds? (data size|the axis)",
    )

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        """Return the engine's version, and the devices that it can use on this machine."""
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        """Return the graph in an operator set that the defect rules cover, and in a form that the engine reads."""
        return hide_outputs_from_subgraphs(lower_opset(graph, REVIEWED_OPSET))

    def init(self, option: ui.RuntimeOption) -> None:
        """Read the option's model, and compile it."""
        self._mapped_weights: list[NDArray[Any]] = []
        graph = option.graph() if option.model_format == ".onnx" else None
        read_model = self._open_ir(option) if graph is None else self._open_graph(graph)
        self._integer_checks = checks_for_inputs(self._inputs, graph) if option.defects == "apply" else []

        self._state_spec: ui.StateSpec | None = None
        self._make_state: Callable[[int], ui.State] | None = None
        if option.device_kind == "npu":
            self._requests = self._compile_for_npu(read_model(), option)
            return

        def read_with_shapes() -> Any:
            return apply_shape_ranges(read_model(), option)

        self._compile_plain_model: Callable[[], Any] | None = partial(compile_model, read_with_shapes, option)
        if graph and option.device_kind == "cpu":
            self._state_spec = ui.StateSpec.from_metadata(graph.metadata)
            self._make_state = self._compile_paged(graph, option) or self._compile_stateful(graph, option)
        if self._make_state is None:
            _ = self._requests  # Reading the property compiles the plain model.
            self._compile_plain_model = None  # This lets go of the uncompiled model.

    def _open_ir(self, option: ui.RuntimeOption) -> Callable[[], Any]:
        """Note the inputs and outputs of an IR file, and return a function that gives its OpenVINO model."""
        model = read_ir(Path(str(option.model)))
        self._inputs = [port_info(port) for port in model.inputs]
        self._outputs = [port_info(port) for port in model.outputs]
        return lambda: model

    def _open_graph(self, graph: ui.Graph) -> Callable[[], Any]:
        """Note the inputs and outputs of an ONNX graph, and return a function that converts it to an OpenVINO model."""
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        return partial(read_graph, graph, self._mapped_weights)

    def _compile_paged(self, graph: ui.Graph, option: ui.RuntimeOption) -> Callable[[int], ui.State] | None:
        """Compile a decoder with PagedAttention, and return what makes its states. None if that cannot be done."""
        decoder = find_paged_decoder(graph) if option.settings("openvino", OpenVinoSettings).paged_attention else None
        if decoder is None:
            return None

        def read_paged() -> Any:
            return make_paged(read_graph(decoder.graph, self._mapped_weights), decoder)

        try:
            compiled_model = compile_model(read_paged, option, only_logits=len(decoder.graph.outputs) == 1)
        except Exception as error:  # The operator is no part of the engine's stable API, and some CPUs lack it.
            logger.warning("openvino keeps the KV cache in variables, since its PagedAttention has failed: %s", error)
            return None
        return partial(PagedState, compiled_model, decoder, integer_checks=self._integer_checks)

    def _compile_stateful(self, graph: ui.Graph, option: ui.RuntimeOption) -> Callable[[int], ui.State] | None:
        """Compile a decoder with its KV cache in variables, and return what makes its states. None for other graphs."""
        decoder = find_fusable_decoder(graph)
        if decoder is None:
            return None

        def read_stateful() -> Any:
            return make_stateful(read_graph(decoder.graph, self._mapped_weights), decoder.spec)

        def read_stateless() -> Any:
            return simplify_attention(read_graph(decoder.graph, self._mapped_weights))

        outputs_beside_the_cache = len(self._outputs) - len(decoder.spec.tensors)
        compile_decoder = partial(compile_model, option=option, only_logits=outputs_beside_the_cache == 1)
        compiled_model = compile_decoder(read_stateful)
        chunk_reader = ChunkReader(partial(compile_decoder, read_stateless), decoder)
        return partial(VariableState, compiled_model, chunk_reader, decoder, integer_checks=self._integer_checks)

    def _compile_for_npu(self, model: Any, option: ui.RuntimeOption) -> RequestPool | RowByRow:
        """Compile the model with bounded shapes, and for a single row where a task's batch can be split."""
        npu.check_inputs_are_bounded(self._inputs, option.shapes)
        batched_inputs = npu.separable_inputs(model, option)
        compiled_model = npu.compile_bounded(model, npu.with_rows(option, batched_inputs, 1))
        requests = RequestPool(compiled_model, self._inputs, self._outputs, self._integer_checks)
        return RowByRow(requests, batched_inputs, self._outputs) if batched_inputs else requests

    @cached_property
    def _requests(self) -> RequestPool | RowByRow:
        assert self._compile_plain_model is not None
        return RequestPool(self._compile_plain_model(), self._inputs, self._outputs, self._integer_checks)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run the model, and return new arrays in the order of its outputs."""
        return self._requests.run(inputs)

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        """Run the model on host buffers, sharing their memory with the engine where it can."""
        self._requests.run_into(inputs, outputs)

    def new_state(self, spec: ui.StateSpec, slots: int) -> ui.State:
        """Return an in-place KV cache if the model was compiled for this spec, and else the default state."""
        if self._make_state is None or spec != self._state_spec:
            return super().new_state(spec, slots)
        return self._make_state(slots)

    def close(self) -> None:
        """Free the compiled models, and only then the weights that they point into."""
        for name in ("_requests", "_make_state", "_compile_plain_model", "_mapped_weights"):
            self.__dict__.pop(name, None)  # After a failed `init`, some of them do not exist.
