"""`OrtBackend` implements the backend contract on ONNX Runtime. The modules beside this one do the work."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ort import engine
from ultra_infer_ort.arrays import ArrayRunner, make_array_runner
from ultra_infer_ort.buffers import OrtBuffer, can_bind_buffers, run_on_buffers
from ultra_infer_ort.calibration import quantise_to_int8
from ultra_infer_ort.defects import DEFECTS
from ultra_infer_ort.dtypes import NATIVE
from ultra_infer_ort.lowering import fuse_attention, lower_graph
from ultra_infer_ort.session import open_session, output_infos
from ultra_infer_ort.settings import OrtSettings
from ultra_infer_ort.state import InPlaceState


class OrtBackend(ui.Backend):
    """Runs one model on ONNX Runtime.

    Most models have one session. A decoder on the CPU has up to two: a fused one, which writes its KV cache in place
    and serves `new_state`, and the plain one, which serves `infer` and is opened only if that is called.
    """

    thread_safe = True
    defects = DEFECTS
    judge_rank = 10
    judge_settings: ClassVar[Mapping[str, Any]] = {"plain": True}

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        """Return the engine's version, and the devices that it can use on this machine."""
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        """Return the graph in the option's precision, and in operators that the installed engine runs well."""
        return lower_graph(graph, option.precision, fuse=not option.settings("ort", OrtSettings).plain)

    @classmethod
    def quantise(
        cls, graph: ui.Graph, samples: Sequence[Mapping[str, NDArray[Any]]], spared: Collection[str], path: Path
    ) -> bool:
        """Write the graph to `path` in int8, calibrated on `samples`. The nodes that make `spared` stay in floats."""
        quantise_to_int8(graph, samples, spared, path)
        return True

    def init(self, option: ui.RuntimeOption) -> None:
        """Open a session for the option's graph."""
        graph = option.graph()
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._gpu_index = option.device_index if option.device_kind == "gpu" else None
        self._can_bind_buffers = can_bind_buffers(graph, self._inputs, self._outputs)
        self._open_plain_session: Callable[[], Any] | None = partial(open_session, graph, option)

        may_fuse = self._gpu_index is None and not option.settings("ort", OrtSettings).plain
        self._state_spec = ui.StateSpec.from_metadata(graph.metadata) if may_fuse else None
        fused_graph = fuse_attention(graph, self._state_spec) if self._state_spec else None
        if fused_graph:
            # The plain session waits, since it would hold the weights a second time and is seldom used.
            self._fused_session = open_session(fused_graph, option)
        else:
            self._fused_session = None
            _ = self._run_on_arrays  # Reading the property opens the plain session.
            # This lets go of the graph. The engine has its own copy of the weights that were inside the file.
            self._open_plain_session = None
        self._outputs = output_infos(graph, self._fused_session or self._plain_session)

    @cached_property
    def _plain_session(self) -> Any:
        assert self._open_plain_session is not None
        return self._open_plain_session()

    @cached_property
    def _run_on_arrays(self) -> ArrayRunner:
        return make_array_runner(self._plain_session, self._inputs, self._outputs)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run the model, and return new arrays in the order of its outputs."""
        return self._run_on_arrays(inputs)

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        """Return a zeroed buffer. It is on the GPU if the model runs there and the engine can bind it."""
        host_buffer = ui.HostBuffer.zeros(info)
        is_native_number = info.dtype.name in NATIVE and not info.dtype.hasobject
        if self._gpu_index is not None and self._can_bind_buffers and is_native_number:
            return OrtBuffer.from_host_array(host_buffer.array, "cuda", self._gpu_index)
        return host_buffer

    def borrow(self, array: Any) -> ui.Buffer:
        """Return a buffer over another library's GPU array, without a copy."""
        if self._gpu_index is None:
            return super().borrow(array)
        return OrtBuffer.from_device_array(array, self._gpu_index)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        """Run the model on buffers. They are copied only if the engine cannot bind them."""
        if self._can_bind_buffers:
            run_on_buffers(self._plain_session, inputs, outputs)
        else:
            super().infer_into(inputs, outputs)

    def new_state(self, spec: ui.StateSpec, slots: int) -> ui.State:
        """Return an in-place KV cache if the graph was fused for this spec, and else the default state."""
        if self._fused_session is None or spec != self._state_spec:
            return super().new_state(spec, slots)
        return InPlaceState(self._fused_session, spec, slots, self._inputs, self._outputs)

    def close(self) -> None:
        """Free the sessions. They have no `close` of their own, and end with the last reference to them."""
        self.__dict__.clear()
