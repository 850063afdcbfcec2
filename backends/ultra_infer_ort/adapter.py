"""`OrtBackend` implements the backend contract on ONNX Runtime. The modules beside this one do the work."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import is_quantised
from ultra_infer_ort import providers
from ultra_infer_ort.arrays import ArrayRunner, make_array_runner
from ultra_infer_ort.buffers import OrtBuffer, can_bind_buffers, run_on_buffers
from ultra_infer_ort.calibration import quantise_to_int8
from ultra_infer_ort.decoder import FusedDecoder, fuse_decoder, log_unfused
from ultra_infer_ort.defects import DEFECTS
from ultra_infer_ort.device_decoder import DeviceDecoder
from ultra_infer_ort.device_state import DeviceState
from ultra_infer_ort.dtypes import NATIVE
from ultra_infer_ort.encoder_lowering import lower_encoder
from ultra_infer_ort.integer_products import use_integer_products
from ultra_infer_ort.lowering import lower_graph
from ultra_infer_ort.placement import nodes_on_cpu
from ultra_infer_ort.session import open_session, output_infos
from ultra_infer_ort.settings import OrtSettings
from ultra_infer_ort.state import InPlaceState

logger = logging.getLogger("ultra_infer.backends.ort")


class OrtBackend(ui.Backend):
    """Runs one model on ONNX Runtime.

    Most models have one session. A decoder has a fused one, which writes its KV cache in place and serves
    `new_state`. Its plain one serves `infer`, and is opened only if that is called.
    """

    thread_safe = True
    shares_buffers = True
    defects = DEFECTS
    judge_rank = 10
    judge_settings: ClassVar[Mapping[str, Any]] = {"plain": True}
    input_errors = (
        r"INVALID_ARGUMENT|[Oo]ut of (range|bounds)|division by zero|greater than specified axis",
        r"Attempting to broadcast|cannot broadcast|[Dd]imension mismatch|mismatched dimensions|cannot be reshaped",
    )

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        """Return the engine's version, and the devices that it can use on this machine."""
        return providers.probe(option)

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        """Return the graph in the option's precision, and in operators that the installed engine runs well."""
        provider = providers.provider_for(option)
        fuse = provider.has_fused_operators and not option.settings("ort", OrtSettings).plain
        if fuse and provider.is_default and option.precision != "fp16":
            graph = lower_encoder(graph)
            if option.precision in ("int8", "int4"):
                graph = use_integer_products(graph)
        return provider.lower(lower_graph(graph, option.precision, fuse))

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
        self._provider = providers.provider_for(option)
        self._memory = self._provider.memory(option.device_index)
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._can_bind_buffers = can_bind_buffers(graph, self._inputs, self._outputs)
        self._state_spec = ui.StateSpec.from_metadata(graph.metadata)
        self._make_state: Callable[[int], ui.State] | None = None
        with self._provider.exclusive:
            self._open(graph, option)

        if self._nodes_on_cpu and not option.settings("ort", OrtSettings).cpu_fallback:
            raise ui.UnsupportedError(
                f"{len(self._nodes_on_cpu)} of its nodes would run on the CPU, first {self._nodes_on_cpu[0]!r}, "
                "and the setting cpu_fallback is off"
            )

    def _open(self, graph: ui.Graph, option: ui.RuntimeOption) -> None:
        self._open_plain_session: Callable[[], Any] | None = partial(open_session, graph, option, self._provider)
        fused_graph = self._fuse(graph, option)
        if fused_graph:
            # The plain session waits, since it would hold the weights a second time and is seldom used.
            session = self._open_decoder(graph, fused_graph, option)
        else:
            session = self._plain_session
            # This lets go of the graph. The engine has its own copy of the weights that were inside the file.
            self._open_plain_session = None
        self._outputs = output_infos(graph, session)
        self._nodes_on_cpu = [] if self._provider.is_default else nodes_on_cpu(session, fused_graph or graph)

    def _fuse(self, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph | None:
        """Return the graph as a fused decoder, or None if it is no decoder or cannot be fused."""
        if self._state_spec is None or option.settings("ort", OrtSettings).plain:
            return None
        if self._state_spec.constants and self._memory is not None:
            logger.info("ort runs an encoder-decoder on a GPU with the default state, one sequence at a time")
            return None
        precision = option.precision or ("int8" if is_quantised(graph) else "fp32")
        dtype = self._provider.attention_dtype(precision)
        if dtype is None:
            log_unfused(f"the provider {self._provider.report.name} has no fused attention at {precision}")
            return None
        return fuse_decoder(graph, self._state_spec, dtype)

    def _open_decoder(self, graph: ui.Graph, fused_graph: ui.Graph, option: ui.RuntimeOption) -> Any:
        """Open the fused decoder for the states that `new_state` will make, and return its session."""
        assert self._state_spec is not None
        if self._memory is None:
            session = open_session(fused_graph, option, self._provider)
            self._make_state = partial(InPlaceState, session, FusedDecoder(fused_graph, self._state_spec))
            return session
        decoder = DeviceDecoder(graph, fused_graph, self._state_spec, option, self._provider, self._memory)
        self._make_state = partial(DeviceState, decoder)
        return decoder.session

    @cached_property
    def _plain_session(self) -> Any:
        assert self._open_plain_session is not None
        return self._open_plain_session()

    @cached_property
    def _run_on_arrays(self) -> ArrayRunner:
        return make_array_runner(self._plain_session, self._inputs, self._outputs)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run the model, and return new arrays in the order of its outputs."""
        exclusive = self._provider.exclusive
        if not exclusive.is_needed:  # A tiny model on the CPU would notice even an empty `with` block.
            return self._run_on_arrays(inputs)
        with exclusive:
            return self._run_on_arrays(inputs)

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs

    def nodes_on_cpu(self) -> Sequence[str]:
        """Return the names of the nodes that the provider lacks, or that a defect rule keeps from it."""
        return self._nodes_on_cpu

    def allocate(self, info: ui.TensorInfo) -> ui.Buffer:
        """Return a zeroed buffer. It is on the GPU if the model runs there and the engine can bind it."""
        host_buffer = ui.HostBuffer.zeros(info)
        is_native_number = info.dtype.name in NATIVE and not info.dtype.hasobject
        if self._memory is not None and self._can_bind_buffers and is_native_number:
            return OrtBuffer.from_host_array(host_buffer.array, self._memory)
        return host_buffer

    def borrow(self, array: Any) -> ui.Buffer:
        """Return a buffer over another library's GPU array, without a copy."""
        if self._memory is None:
            return super().borrow(array)
        return OrtBuffer.from_device_array(array, self._memory)

    def infer_into(self, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
        """Run the model on buffers. They are copied only if the engine cannot bind them."""
        if not self._can_bind_buffers:
            super().infer_into(inputs, outputs)
            return
        with self._provider.exclusive:
            run_on_buffers(self._plain_session, self._memory, inputs, outputs)

    def new_state(self, spec: ui.StateSpec, slots: int) -> ui.State:
        """Return an in-place KV cache if the graph was fused for this spec, and else the default state."""
        if self._make_state is None or spec != self._state_spec:
            return super().new_state(spec, slots)
        return self._make_state(slots)

    def close(self) -> None:
        """Free the sessions. They have no `close` of their own, and end with the last reference to them."""
        if "_provider" in self.__dict__:
            with self._provider.exclusive:
                self.__dict__.clear()
