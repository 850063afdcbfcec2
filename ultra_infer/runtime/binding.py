"""Turning what a caller binds (arrays, buffers, other libraries' tensors) into checked buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.compat_runtime.fd_tensor import FDTensor
from ultra_infer.contract.backend import Backend
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.inputs import InputChecker, convert

_DLPACK_HOST = (1, 3)  # Plain memory, and memory that CUDA has pinned.


def bind_inputs(inputs: Mapping[str, Any], checker: InputChecker, backend: Backend) -> dict[str, Buffer]:
    checker.check_names(inputs)
    bound: dict[str, Buffer] = {}
    for name, info in checker.infos.items():
        value = _unwrap(inputs[name], backend)
        if not isinstance(value, Buffer):
            value = HostBuffer(convert(value, info), borrowed=True)
        _check_dtype(value, info)
        checker.check_shape(name, value.shape)
        bound[name] = value
    return bound


def bind_outputs(
    outputs: Mapping[str, Any], infos: Sequence[TensorInfo], inputs: Mapping[str, Buffer], backend: Backend
) -> dict[str, Buffer]:
    by_name = {info.name: info for info in infos}
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f"expected a dict with at least one of the outputs {list(by_name)}")
    bound: dict[str, Buffer] = {}
    for name, given in outputs.items():
        if name not in by_name:
            raise InputError(f"the model has no output {name!r}. {suggest(name, by_name)}")
        value, info = _unwrap(given, backend), by_name[name]
        if not isinstance(value, Buffer):
            if not (isinstance(value, np.ndarray) and value.flags.carray):
                raise InputError(f"the output {name!r} must be bound to a writable, C-ordered array or a buffer")
            if not info.accepts(value.shape):
                raise InputError(f"the output {info} cannot go into an array of shape {list(value.shape)}")
            value = HostBuffer(value, borrowed=True)
        _check_dtype(value, info)
        for other, buffer in (*inputs.items(), *bound.items()):
            if _overlap(value, buffer):
                raise InputError(f"the output {name!r} shares its memory with {other!r}. Give it its own.")
        bound[name] = value
    return bound


def _unwrap(value: Any, backend: Backend) -> Any:
    if isinstance(value, FDTensor):
        value = value.data
    if isinstance(value, Buffer | np.ndarray):
        return value
    if hasattr(value, "__dlpack_device__"):
        return np.from_dlpack(value) if value.__dlpack_device__()[0] in _DLPACK_HOST else backend.borrow(value)
    return backend.borrow(value) if hasattr(value, "__cuda_array_interface__") else value


def _check_dtype(buffer: Buffer, info: TensorInfo) -> None:
    if buffer.dtype != info.dtype:
        raise InputError(f"{info.name!r} is {info.dtype}, and the memory bound to it holds {buffer.dtype}")


def _overlap(one: Buffer, other: Buffer) -> bool:
    if isinstance(one, HostBuffer) and isinstance(other, HostBuffer):
        return one is other or np.may_share_memory(one.array, other.array)
    return one is other
