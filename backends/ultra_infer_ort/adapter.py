"""The backend's calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import convert_floats, lower_opset
from ultra_infer_ort import engine
from ultra_infer_ort.buffers import OrtBuffer, run_bound
from ultra_infer_ort.calibrating import calibrate
from ultra_infer_ort.defects import DEFECTS
from ultra_infer_ort.dtypes import AS_BYTES, NATIVE
from ultra_infer_ort.lowering import fuse_attention, fuse_projections
from ultra_infer_ort.session import open_session
from ultra_infer_ort.state import InPlaceState
from ultra_infer_ort.values import runner


class OrtBackend(ui.Backend):
    thread_safe = True
    defects = DEFECTS

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        graph = convert_floats(graph, option.precision) if option.precision in ("fp32", "fp16") else graph
        graph = fuse_projections(graph, round_activations=option.precision in ("int8", "int4"))
        opset, ir_version = engine.newest_versions()
        graph = lower_opset(graph, opset)
        if graph.model.ir_version > ir_version:  # What a newer IR adds are types, which the engine checks itself.
            graph = graph.with_model(graph.copy_model())
            graph.model.ir_version = ir_version
        return graph

    @classmethod
    def quantise(
        cls, graph: ui.Graph, samples: Sequence[Mapping[str, NDArray[Any]]], spared: Collection[str], path: Path
    ) -> bool:
        calibrate(graph, samples, spared, path)
        return True

    def init(self, option: ui.RuntimeOption) -> None:
        graph = option.graph()
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._gpu = option.device_index if option.device_kind == "gpu" else None
        self._spec = ui.StateSpec.from_metadata(graph.metadata) if self._gpu is None else None
        fused = fuse_attention(graph, self._spec) if self._spec else None
        self._in_place = open_session(fused, option) if fused else None
        self._open: Callable[[], Any] | None = lambda: open_session(graph, option)
        if not fused:  # A decoder's plain session holds its weights again, and is seldom used.
            _, self._open = self._run, None  # The engine has its own copy of weights that were inside the file.
        # A binding cannot hold text, and hands back the input or the weight itself where no node makes an output.
        made = {name for node in graph.model.graph.node for name in node.output}
        self._can_bind = made >= {info.name for info in self._outputs} and not any(
            info.dtype.hasobject or info.dtype.name in AS_BYTES for info in (*self._inputs, *self._outputs)
        )

    @cached_property
    def _session(self) -> Any:
        assert self._open is not None
        return self._open()

    @cached_property
    def _run(self) -> Callable[[Mapping[str, NDArray[Any]]], list[NDArray[Any]]]:
        return runner(self._session, self._inputs, self._outputs)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return self._run(inputs)

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        host = ui.HostBuffer.zeros(info)
        if self._gpu is None or not self._can_bind or info.dtype.name not in NATIVE or info.dtype.hasobject:
            return host
        return OrtBuffer.holding(host.array, "cuda", self._gpu)

    def borrow(self, array: Any) -> ui.Buffer:
        return super().borrow(array) if self._gpu is None else OrtBuffer.borrowing(array, self._gpu)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        if self._can_bind:
            run_bound(self._session, inputs, outputs)
        else:
            super().infer_into(inputs, outputs)

    def new_state(self, spec: ui.StateSpec, slots: int) -> ui.State:
        if self._in_place is None or spec != self._spec:
            return super().new_state(spec, slots)
        return InPlaceState(self._in_place, spec, slots, self._inputs, self._outputs)

    def close(self) -> None:
        self.__dict__.clear()
