"""The checks behind `Runtime.infer_into`, which turn a caller's arrays, buffers and other tensors into buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.compat_runtime.fd_tensor import FDTensor
from ultra_infer.contract.backend import Backend
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.inputs import InputChecker, as_input_array

# DLPack's numbers for the two kinds of host memory: plain, and pinned by CUDA.
_DLPACK_CPU = 1
_DLPACK_CUDA_HOST = 3


def bind_inputs(inputs: Mapping[str, Any], checker: InputChecker, backend: Backend) -> dict[str, Buffer]:
    """Return a checked buffer for each of the model's inputs. An array is copied only if it must be converted."""
    checker.check_names(inputs)
    buffers: dict[str, Buffer] = {}
    for name, info in checker.infos.items():
        value = _unwrap(inputs[name], backend)
        buffer = value if isinstance(value, Buffer) else HostBuffer(as_input_array(value, info), borrowed=True)
        _check_dtype(buffer, info)
        checker.check_shape(name, buffer.shape)
        buffers[name] = buffer
    return buffers


def bind_outputs(
    outputs: Mapping[str, Any], infos: Sequence[TensorInfo], inputs: Mapping[str, Buffer], backend: Backend
) -> dict[str, Buffer]:
    """Return a checked buffer for each output that the caller asks for. None may share memory with another tensor."""
    infos_by_name = {info.name: info for info in infos}
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f"expected a dict with at least one of the outputs {list(infos_by_name)}")

    buffers: dict[str, Buffer] = {}
    for name, value in outputs.items():
        if name not in infos_by_name:
            raise InputError(f"the model has no output {name!r}. {suggest(name, infos_by_name)}")
        info = infos_by_name[name]
        buffer = _output_buffer(_unwrap(value, backend), info)
        _check_dtype(buffer, info)
        for other_name, other_buffer in (*inputs.items(), *buffers.items()):
            if _share_memory(buffer, other_buffer):
                raise InputError(f"the output {name!r} shares its memory with {other_name!r}. Give it its own.")
        buffers[name] = buffer
    return buffers


def _output_buffer(value: Any, info: TensorInfo) -> Buffer:
    """Return a buffer over the caller's own memory. A converted copy would not do, as the result must land there."""
    if isinstance(value, Buffer):
        return value
    if not (isinstance(value, np.ndarray) and value.flags.carray):
        raise InputError(f"the output {info.name!r} must be bound to a writable, C-ordered array or a buffer")
    if not info.accepts(value.shape):
        raise InputError(f"the output {info} cannot go into an array of shape {list(value.shape)}")
    return HostBuffer(value, borrowed=True)


def _unwrap(value: Any, backend: Backend) -> Any:
    """Return an FDTensor or another library's tensor as an array or a buffer over the same memory.

    Any other value, such as a list, is returned as it is.
    """
    if isinstance(value, FDTensor):
        value = value.data
    if isinstance(value, Buffer | np.ndarray):
        return value
    if hasattr(value, "__dlpack_device__"):
        device_type = value.__dlpack_device__()[0]
        if device_type in (_DLPACK_CPU, _DLPACK_CUDA_HOST):
            return np.from_dlpack(value)
        return backend.borrow(value)
    if hasattr(value, "__cuda_array_interface__"):
        return backend.borrow(value)
    return value


def _check_dtype(buffer: Buffer, info: TensorInfo) -> None:
    if buffer.dtype != info.dtype:
        raise InputError(f"{info.name!r} is {info.dtype}, and the memory bound to it holds {buffer.dtype}")


def _share_memory(first: Buffer, second: Buffer) -> bool:
    """Return whether two buffers may overlap. Device buffers are known to do so only if they are the same object."""
    if first is second:
        return True
    if isinstance(first, HostBuffer) and isinstance(second, HostBuffer):
        return np.may_share_memory(first.array, second.array)
    return False
