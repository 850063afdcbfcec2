"""FastDeploy's and PaddleX's spellings. Each call writes through to the fields of `RuntimeOption`.

This is the one module outside the backends that names an engine.
"""

import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ultra_infer.base.errors import (
    BackendUnavailableError,
    ConfigError,
    InputError,
    UnsupportedError,
    suggest,
)
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from ultra_infer.ir.graph import Graph

BACKEND_ALIASES = {"onnxruntime": "ort", "trt": "tensorrt", "om": "ascend"}


class ModelFormat(enum.Enum):
    """A file's suffix decides how it is read. PADDLE is here to be refused with advice."""

    AUTOREC = "auto"
    ONNX = "onnx"
    OM = "om"
    PADDLE = "paddle"


def _is_usable(backend: str) -> bool:
    from ultra_infer.contract import option, registry

    try:
        return bool(registry.backend_class(backend).probe(option.RuntimeOption()).devices)
    except BackendUnavailableError:
        return False


def is_built_with_ort() -> bool:
    return _is_usable("ort")


def is_built_with_openvino() -> bool:
    return _is_usable("openvino")


def is_built_with_trt() -> bool:
    return _is_usable("tensorrt")


def is_built_with_om() -> bool:
    return _is_usable("ascend")


class OptionCalls:
    """The FastDeploy methods of `RuntimeOption`."""

    __slots__ = ()

    model: "str | os.PathLike[str] | bytes | Graph | None"
    backend: str | None
    device: str
    precision: str | None
    threads: int | None
    shapes: dict[str, Any]
    backend_options: dict[str, dict[str, Any]]

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def set_model_path(
        self,
        model_path: str | os.PathLike[str],
        params_path: str = "",
        model_format: ModelFormat = ModelFormat.AUTOREC,
    ) -> None:
        _refuse_paddle(params_path, model_format)
        self._set(model=model_path)

    def set_model_buffer(
        self,
        model_buffer: bytes,
        params_buffer: bytes | str = "",
        model_format: ModelFormat = ModelFormat.AUTOREC,
    ) -> None:
        _refuse_paddle(params_buffer, model_format)
        self._set(model=model_buffer)

    def use_cpu(self) -> None:
        self._set(device="cpu")

    def use_gpu(self, device_id: int = 0) -> None:
        self._set(device=f"gpu:{device_id}" if device_id else "gpu")

    def use_ascend(self, device_id: int = 0) -> None:
        self._set(device=f"npu:{device_id}" if device_id else "npu")

    def use_ort_backend(self) -> None:
        self._set(backend="ort")

    def use_openvino_backend(self) -> None:
        self._set(backend="openvino")

    def use_trt_backend(self) -> None:
        self._set(backend="tensorrt")

    def use_om_backend(self) -> None:
        self._set(backend="ascend")

    def set_cpu_thread_num(self, thread_num: int = -1) -> None:
        self._set(threads=None if thread_num == -1 else thread_num)

    def enable_pinned_memory(self) -> None:
        self.backend_options.setdefault("tensorrt", {})["pinned_memory"] = True

    def disable_pinned_memory(self) -> None:
        self.backend_options.setdefault("tensorrt", {})["pinned_memory"] = False

    @property
    def ort_option(self) -> "_OrtOption":
        return _OrtOption(self)

    @property
    def openvino_option(self) -> "_OpenVinoOption":
        return _OpenVinoOption(self)

    @property
    def trt_option(self) -> "_TrtOption":
        return _TrtOption(self)


def _refuse_paddle(parameters: object, model_format: ModelFormat) -> None:
    if parameters or model_format is ModelFormat.PADDLE:
        raise UnsupportedError("Paddle's own model format is not read. Convert the model with paddle2onnx.")


class _View:
    """Has slots, so that a misspelt attribute is an error and not a setting that does nothing."""

    __slots__ = ("option",)

    def __init__(self, option: OptionCalls) -> None:
        self.option = option


class _Setting:
    """An attribute that lives in `backend_options`."""

    def __init__(self, backend: str, default: object) -> None:
        self._backend, self._default = backend, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = name

    def __get__(self, view: _View, owner: type) -> Any:
        return view.option.backend_options.get(self._backend, {}).get(self._key, self._default)

    def __set__(self, view: _View, value: object) -> None:
        view.option.backend_options.setdefault(self._backend, {})[self._key] = value


class _Threads:
    def __get__(self, view: _View, owner: type) -> int:
        return view.option.threads or -1

    def __set__(self, view: _View, value: int) -> None:
        view.option.set_cpu_thread_num(value)


class _Half:
    def __get__(self, view: _View, owner: type) -> bool:
        return str(view.option.precision).lower() == "fp16"

    def __set__(self, view: _View, value: bool) -> None:
        if value or self.__get__(view, type(view)):
            view.option._set(precision="fp16" if value else None)


class _OrtOption(_View):
    __slots__ = ()

    graph_optimization_level = _Setting("ort", -1)
    inter_op_num_threads = _Setting("ort", -1)
    execution_mode = _Setting("ort", -1)
    intra_op_num_threads = _Threads()
    enable_fp16 = _Half()


class _OpenVinoOption(_View):
    __slots__ = ()

    num_streams = _Setting("openvino", 1)
    hint = _Setting("openvino", "UNDEFINED")
    cpu_thread_num = _Threads()

    def set_device(self, name: str = "CPU") -> None:
        """Takes OpenVINO's spelling: 'CPU', 'GPU.1'."""
        if ":" in name or name.upper() == "AUTO":
            raise ConfigError(f"{name!r} would let OpenVINO change device silently. Name one: CPU, GPU or NPU.")
        self.option._set(device=name.lower().replace(".", ":"))

    def set_shape_info(self, shape_info: Mapping[str, Sequence[int]]) -> None:
        self.option.shapes.update({name: ShapeRange.parse(list(shape)) for name, shape in shape_info.items()})


class _TrtOption(_View):
    __slots__ = ()

    serialize_file = _Setting("tensorrt", "")
    max_batch_size = _Setting("tensorrt", 32)
    max_workspace_size = _Setting("tensorrt", 2**30)
    enable_fp16 = _Half()

    def set_shape(
        self,
        tensor_name: str,
        min_shape: Sequence[int],
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
    ) -> None:
        usual = opt_shape or min_shape
        self.option.shapes[tensor_name] = ShapeRange(tuple(min_shape), tuple(usual), tuple(max_shape or usual))


class FDTensor:
    """A named handle on an array, a device array or a buffer. It never copies what it is given."""

    def __init__(self, data: Any = None, name: str = "") -> None:
        self.data, self.name = data, name

    def from_numpy(self: Any, array: Array | None = None, share_buffer: bool = True) -> "FDTensor":
        """Works on a tensor, which it fills, and on the class, where it makes one."""
        tensor, source = (self, array) if isinstance(self, FDTensor) else (FDTensor(), self)
        tensor.data = np.asarray(source) if share_buffer else np.array(source)
        return tensor

    @classmethod
    def from_dlpack(cls, name: Any, tensor: Any = None) -> Self:
        """Takes an object with `__dlpack__`, with or without a name before it."""
        return cls(name) if tensor is None else cls(tensor, name)

    def numpy(self) -> Array:
        data = self._filled()
        if isinstance(data, Buffer):
            return data.array if isinstance(data, HostBuffer) else data.read()
        return data if isinstance(data, np.ndarray) else np.from_dlpack(data)

    @property
    def shape(self) -> list[int]:
        return list(self._filled().shape)

    @property
    def dtype(self) -> Any:
        return self._filled().dtype

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._filled().__dlpack__(**arguments)

    def __dlpack_device__(self) -> Any:
        return self._filled().__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.data.__cuda_array_interface__

    def _filled(self) -> Any:
        if self.data is None:
            raise InputError("this FDTensor is empty. Fill it with from_numpy, or run zero_copy_infer first.")
        return self.data


class RuntimeCalls(ABC):
    """The FastDeploy methods of `Runtime`. The bindings belong to one thread: give each a `clone()`."""

    def __init__(self) -> None:
        self._bound_inputs: dict[str, FDTensor] = {}
        self._bound_outputs: dict[str, FDTensor] = {}
        self._last_outputs: dict[str, FDTensor] = {}

    @property
    @abstractmethod
    def inputs(self) -> list[TensorInfo]: ...

    @property
    @abstractmethod
    def outputs(self) -> list[TensorInfo]: ...

    @abstractmethod
    def allocate(self, info: TensorInfo) -> Buffer: ...

    @abstractmethod
    def infer_into(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None: ...

    def num_inputs(self) -> int:
        return len(self.inputs)

    def num_outputs(self) -> int:
        return len(self.outputs)

    def get_input_info(self, index: int) -> TensorInfo:
        return _at(self.inputs, index, "input")

    def get_output_info(self, index: int) -> TensorInfo:
        return _at(self.outputs, index, "output")

    def bind_input_tensor(self, name: str, tensor: Any) -> None:
        self._bound_inputs[_named(self.inputs, name, "input")] = _as_tensor(tensor)

    def bind_output_tensor(self, name: str, tensor: Any) -> None:
        self._bound_outputs[_named(self.outputs, name, "output")] = _as_tensor(tensor)

    def zero_copy_infer(self) -> None:
        """Runs on the bound inputs. An output that is not bound stays on the device until it is read."""
        results = {info.name: self._bound_outputs.get(info.name) or FDTensor() for info in self.outputs}
        for info in self.outputs:
            results[info.name].name = info.name
            if results[info.name].data is None:
                results[info.name].data = self.allocate(info)
        self.infer_into(
            {name: tensor._filled() for name, tensor in self._bound_inputs.items()},
            {name: tensor.data for name, tensor in results.items()},
        )
        self._last_outputs = results

    def get_output_tensor(self, name: str) -> FDTensor:
        if _named(self.outputs, name, "output") not in self._last_outputs:
            raise InputError(f"the output {name!r} has no value yet. Call zero_copy_infer first.")
        return self._last_outputs[name]


def _as_tensor(value: Any) -> FDTensor:
    return value if isinstance(value, FDTensor) else FDTensor(value)


def _at(infos: Sequence[TensorInfo], index: int, side: str) -> TensorInfo:
    if not 0 <= index < len(infos):
        raise InputError(f"there is no {side} {index}: the model has {len(infos)}")
    return infos[index]


def _named(infos: Sequence[TensorInfo], name: str, side: str) -> str:
    names = [info.name for info in infos]
    if name not in names:
        raise InputError(f"the model has no {side} {name!r}. {suggest(name, names)}")
    return name
