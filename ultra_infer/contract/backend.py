"""The contract between the runtime and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.contract.defects import Defect
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.contract.state import BufferedState, State, StateSpec
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo

_USUAL_DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


@dataclass(frozen=True)
class DeviceSupport:
    """What a backend can do on one kind of device."""

    precisions: Collection[str] = ("fp32",)
    dtypes: Collection[str] = _USUAL_DTYPES
    """NumPy's names of the types that a model's inputs and outputs may have; 'object' is text."""
    rank: int | None = None
    """Automatic selection tries the lowest first. With None, the backend runs only when it is named."""
    count: int = 1
    hardware: str = ""
    """The device's own name. Cached choices and programs are not carried to other hardware."""


@dataclass(frozen=True)
class Probe:
    """What a backend finds on this machine."""

    version: str = ""
    devices: Mapping[str, DeviceSupport] = field(default_factory=dict)
    """By kind: 'cpu', 'gpu' or 'npu'."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each kind that it could serve but cannot here: why not, and the mend."""
    notes: tuple[str, ...] = ()
    """What a user should know even though it works."""


class Backend(ABC):
    """A new backend writes the first four methods. docs/backends.md describes the rest.

    The class is made without arguments. Its module must import without the engine, so that `probe`
    can say what is missing.
    """

    formats: ClassVar[tuple[str, ...]] = (".onnx",)
    devices: ClassVar[tuple[str, ...]] = ("cpu", "gpu", "npu")
    """The kinds that it could ever serve, its usual one first. It is not probed for any other."""
    defects: ClassVar[Sequence[Defect]] = ()
    thread_safe: ClassVar[bool] = False
    """With False, the runtime lets one call in at a time."""

    @abstractmethod
    def init(self, option: RuntimeOption) -> None:
        """Compiles `option.graph()`, or the file `option.model` if that has one of the other `formats`."""

    @abstractmethod
    def infer(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The inputs come checked, but may be strided or read-only. The outputs become the caller's."""

    @abstractmethod
    def get_input_infos(self) -> list[TensorInfo]: ...

    @abstractmethod
    def get_output_infos(self) -> list[TensorInfo]: ...

    @classmethod
    def probe(cls, option: RuntimeOption) -> Probe:
        """Looks for the engine and its devices, without loading a model."""
        return Probe(devices={"cpu": DeviceSupport()})

    @classmethod
    def lower(cls, graph: Graph, option: RuntimeOption) -> Graph:
        """Rewrites what this engine runs better another way. Keeps tensor names, and all it does not know."""
        return graph

    @classmethod
    def convert(cls, graph: Graph, folder: Path, option: RuntimeOption) -> Path:
        """Writes the graph into `folder` in a format that `init` reads."""
        if ".onnx" not in cls.formats:
            raise UnsupportedError(f"it reads only {', '.join(cls.formats)} files, and cannot convert ONNX")
        return graph.save(folder / "model.onnx").file()

    @classmethod
    def quantise(
        cls, graph: Graph, samples: Sequence[Mapping[str, Array]], spared: Collection[str], path: Path
    ) -> bool:
        """Writes the graph to `path` in int8, with standard Q/DQ nodes that suit `samples`. False if it has no tool.

        The nodes that make the tensors in `spared` stay in floats.
        """
        return False

    def allocate(self, info: TensorInfo) -> Buffer:
        """Zeroed memory where the engine computes. Dynamic dimensions start empty."""
        return HostBuffer.zeros(info)

    def borrow(self, array: Any) -> Buffer:
        """Another library's device array (DLPack or the CUDA array interface) as a buffer, with no copy."""
        raise UnsupportedError(
            f"this backend cannot use a {type(array).__name__} in device memory. Copy it to a NumPy array."
        )

    def infer_into(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """Runs on buffers, and fills those of the outputs that are asked for.

        Each is a `HostBuffer`, or came from this backend's `allocate` or `borrow`.
        """
        arrays = {name: b.array if isinstance(b, HostBuffer) else b.read() for name, b in inputs.items()}
        for info, result in zip(self.get_output_infos(), self.infer(arrays), strict=True):
            if isinstance(buffer := outputs.get(info.name), HostBuffer):
                buffer.adopt(np.asarray(result, order="C"))
            elif buffer is not None:
                buffer.write(result)

    def new_state(self, spec: StateSpec, slots: int) -> State:
        """Tensors that feed back from step to step and stay on the device, for `slots` sequences."""
        return BufferedState(self, spec, slots)

    @classmethod
    def device_memory(cls, option: RuntimeOption) -> int | None:
        """The bytes in use on the option's device, by all processes. None for a CPU, or where it is not known."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees everything. It is also called after `init` has failed halfway."""
