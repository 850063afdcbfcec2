"""`Backend`, the class through which the runtime uses an engine, and the results of probing one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.contract.buffer import Buffer, HostBuffer, host_array
from ultra_infer.contract.buffered_state import BufferedState
from ultra_infer.contract.defects import Defect
from ultra_infer.contract.option import DEVICES, RuntimeOption
from ultra_infer.contract.state import State, StateSpec
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo

_FLOAT_DTYPES = ("float16", "float32", "float64")
_INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DEFAULT_DTYPES = ("bool", *_FLOAT_DTYPES, *_INTEGER_DTYPES)


@dataclass(frozen=True)
class Provider:
    """One of several ways in which an engine reaches a device. The backend's setting `provider` names one."""

    name: str
    device: str
    """'cpu', 'gpu' or 'npu'. It is empty if that is not known, since the provider did not load."""
    version: str = ""
    adapters: tuple[str, ...] = ()
    """The name of each device that it can use, by index."""
    is_software: bool = False
    """Whether the adapter only imitates such a device, and computes on the CPU."""
    missing: str = ""
    """Why it cannot be used here, and how to fix that. It is empty if it can."""


@dataclass(frozen=True)
class DeviceSupport:
    """What a backend can do on one kind of device."""

    precisions: Collection[str] = ("fp32",)
    """The values of `RuntimeOption.precision` that the backend honours."""
    dtypes: Collection[str] = _DEFAULT_DTYPES
    """NumPy's names for the types that a model's inputs and outputs may have. Text is 'object'."""
    rank: int | None = None
    """Automatic selection tries the lowest rank first. With None, the backend runs only when it is named."""
    count: int = 1
    """How many devices of this kind there are."""
    hardware: str = ""
    """The device's product name. Cached choices and compiled programs are not reused on other hardware."""
    last_resort: bool = False
    """Whether the backend is slow and runs nearly everything. It then gets the nodes that all ranked ones refuse."""
    needs_shapes: bool = False
    """Whether the engine compiles for a range of input shapes. It then gets a task's `task_shapes` among `shapes`."""
    provider: Provider | None = None
    """The provider through which the option would run, if the engine has several."""


@dataclass(frozen=True)
class Probe:
    """What a backend finds on this machine."""

    version: str = ""
    """The engine's version."""
    devices: Mapping[str, DeviceSupport] = field(default_factory=dict)
    """The devices that it can use, by kind: 'cpu', 'gpu' or 'npu'."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each kind of device that it supports but cannot use here, the reason and how to fix it."""
    notes: tuple[str, ...] = ()
    """Anything that a user should know even though the backend works."""
    providers: tuple[Provider, ...] = ()
    """All of the engine's providers, usable or not. They are needed only for an option that has no model."""


class Backend(ABC):
    """An adapter for one inference engine. An instance runs one model.

    A new backend writes the four abstract methods. Everything else has a working default, which docs/backends.md
    describes. The class is instantiated without arguments. Its module must import without the engine, so that `probe`
    can say what is missing.
    """

    formats: ClassVar[tuple[str, ...]] = (".onnx",)
    """The suffixes of the model files that `init` reads."""
    devices: ClassVar[tuple[str, ...]] = DEVICES
    """The kinds of device that the backend could ever use, its default first. It is not probed for any other."""
    defects: ClassVar[Sequence[Defect]] = ()
    """The engine's known defects. The runtime checks every node against them before it calls `init`."""
    thread_safe: ClassVar[bool] = False
    """Whether several threads may run the model at once. If not, the runtime lets one call in at a time."""
    shares_buffers: ClassVar[bool] = False
    """Whether a buffer of one instance works in any other on the same device, so that tensors can stay there."""
    judge_rank: ClassVar[int | None] = None
    """When to ask this backend, on the CPU, to check another's answer: the lowest first. With None, it never is."""
    judge_settings: ClassVar[Mapping[str, Any]] = {}
    """Its `backend_options` as a judge. They should switch off the optimiser, and all lowering that is for speed."""
    input_errors: ClassVar[Sequence[str]] = ()
    """Regular expressions for the engine's errors that blame an input's values or shapes. A server answers them 400."""

    @abstractmethod
    def init(self, option: RuntimeOption) -> None:
        """Compile `option.graph()`, or the file `option.model` if that is in one of the other `formats`."""

    @abstractmethod
    def infer(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Run the model, and return its outputs in order.

        The inputs have been checked, but may be strided or read-only. The outputs become the caller's, so the engine
        must not reuse their memory.
        """

    @abstractmethod
    def get_input_infos(self) -> list[TensorInfo]:
        """Return the model's inputs, in order."""

    @abstractmethod
    def get_output_infos(self) -> list[TensorInfo]:
        """Return the model's outputs, in order."""

    @classmethod
    def probe(cls, option: RuntimeOption) -> Probe:
        """Look for the engine and its devices, without loading a model."""
        return Probe(devices={"cpu": DeviceSupport()})

    @classmethod
    def lower(cls, graph: Graph, option: RuntimeOption) -> Graph:
        """Return the graph, rewritten into the forms that this engine runs best.

        The result must keep the names of tensors, and every node that the backend does not recognise.
        """
        return graph

    @classmethod
    def convert(cls, graph: Graph, folder: Path, option: RuntimeOption) -> Path:
        """Write the graph into `folder` in a format that `init` reads, and return the model's file."""
        if ".onnx" not in cls.formats:
            raise UnsupportedError(f"it reads only {', '.join(cls.formats)} files, and cannot convert ONNX")
        return graph.save(folder / "model.onnx").file()

    @classmethod
    def quantise(
        cls, graph: Graph, samples: Sequence[Mapping[str, Array]], spared: Collection[str], path: Path
    ) -> bool:
        """Write an int8 version of the graph to `path`, and return True. Return False if the backend has no such tool.

        The version uses the standard QuantizeLinear and DequantizeLinear nodes, calibrated on `samples`. The nodes
        that compute the tensors named in `spared` stay in floating point.
        """
        return False

    def nodes_on_cpu(self) -> Sequence[str]:
        """Return the names of the nodes that the engine computes on the CPU, although it was given another device."""
        return ()

    def allocate(self, info: TensorInfo) -> Buffer:
        """Return zeroed memory for a tensor, where the engine computes. A dynamic dimension starts with size 0."""
        return HostBuffer.zeros(info)

    def borrow(self, array: Any) -> Buffer:
        """Wrap another library's device array as a buffer, without a copy.

        The array offers DLPack or the CUDA array interface.
        """
        raise UnsupportedError(
            f"this backend cannot use a {type(array).__name__} in device memory. Copy it to a NumPy array."
        )

    def infer_into(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """Run the model on buffers, and fill those in `outputs`, which may leave some of the model's outputs out.

        Each buffer is a `HostBuffer`, or came from this backend's `allocate` or `borrow`.
        """
        arrays = {name: host_array(buffer) for name, buffer in inputs.items()}
        for info, result in zip(self.get_output_infos(), self.infer(arrays), strict=True):
            buffer = outputs.get(info.name)
            if isinstance(buffer, HostBuffer):
                buffer.adopt(np.asarray(result, order="C"))
            elif buffer is not None:
                buffer.write(result)

    def new_state(self, spec: StateSpec, slots: int) -> State:
        """Return the state, such as a KV cache, for `slots` sequences. It stays on the device between steps."""
        return BufferedState(self, spec, slots)

    @classmethod
    def device_memory(cls, option: RuntimeOption) -> int | None:
        """Return the bytes that all processes use on the option's device, or None for a CPU or if it is not known."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free everything that the backend holds. This is also called after `init` has failed halfway."""
