"""GPU memory as OrtValues, and binding buffers to a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ort import engine


class OrtBuffer(ui.Buffer):
    """`device` is ONNX Runtime's name for it. A `borrowed` buffer keeps its place and shape."""

    def __init__(self, value: Any, dtype: np.dtype[Any], device: str, index: int, borrowed: bool = False) -> None:
        self._value, self.dtype = value, dtype
        self.device, self.index, self.borrowed = device, index, borrowed

    @classmethod
    def holding(cls, array: NDArray[Any], device: str, index: int) -> "OrtBuffer":
        return cls(_upload(array, device, index), array.dtype, device, index)

    @classmethod
    def borrowing(cls, array: Any, index: int) -> "OrtBuffer":
        if not hasattr(array, "__dlpack__"):
            raise ui.UnsupportedError(f"ort takes device arrays through DLPack, which {type(array).__name__} lacks")
        if array.__dlpack_device__()[1] != index:
            raise ui.InputError(f"the array is on GPU {array.__dlpack_device__()[1]}, and the model on GPU {index}")
        value = engine.module().OrtValue.from_dlpack(array)
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        return cls(value, np.dtype({"float": "float32"}.get(name, name)), value.device_name(), index, True)

    @property
    def value(self) -> Any:
        if self._value is None:
            raise ui.InferenceError("this buffer is closed")
        return self._value

    def adopt(self, value: Any) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape())

    def write(self, array: NDArray[Any]) -> None:
        self.check_dtype(array)
        if array.shape == self.shape and array.size:
            self.value.update_inplace(np.asarray(array, order="C"))
        elif not self.borrowed:
            self._value = _upload(array, self.device, self.index)
        elif array.shape != self.shape:
            raise ui.InputError(f"the bound array has shape {list(self.shape)}, got {list(array.shape)}")

    def read(self) -> NDArray[Any]:
        return np.array(self.value.numpy())

    def close(self) -> None:
        self._value = None

    def __dlpack__(self, **arguments: Any) -> Any:
        return self.value.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self.value.__dlpack_device__()


def _upload(array: NDArray[Any], device: str, index: int) -> Any:
    return engine.module().OrtValue.ortvalue_from_numpy(np.array(array, order="C"), device, index)


def run_bound(session: Any, inputs: Mapping[str, ui.Buffer], outputs: Mapping[str, ui.Buffer]) -> None:
    binding = session.io_binding()
    for name, buffer in inputs.items():
        binding.bind_ortvalue_input(name, _in_place(buffer))
    for name, buffer in outputs.items():
        if getattr(buffer, "borrowed", False):
            binding.bind_ortvalue_output(name, _in_place(buffer))
        elif isinstance(buffer, OrtBuffer):
            binding.bind_output(name, buffer.device, buffer.index)
        else:
            binding.bind_output(name)
    binding.synchronize_inputs()
    try:
        session.run_with_iobinding(binding)
    except RuntimeError as error:
        if "shape verification failed" in str(error) or "pre-allocated" in str(error):
            raise ui.InputError(f"an array bound to an output has the wrong shape: {error}") from error
        raise
    binding.synchronize_outputs()
    for buffer, value in zip(outputs.values(), binding.get_outputs(), strict=True):
        if isinstance(buffer, OrtBuffer) and not buffer.borrowed:
            buffer.adopt(value)
        elif isinstance(buffer, ui.HostBuffer) and not buffer.borrowed:
            buffer.adopt(value.numpy())


def _in_place(buffer: ui.Buffer) -> Any:
    if isinstance(buffer, OrtBuffer):
        return buffer.value
    if isinstance(buffer, ui.HostBuffer):
        return engine.module().OrtValue.ortvalue_from_numpy(buffer.array)
    raise ui.InputError(f"a {type(buffer).__name__} belongs to another backend. Allocate it from this runtime.")
