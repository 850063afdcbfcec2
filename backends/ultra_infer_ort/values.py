"""Passing arrays into a session and out of it."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import pack, unpack
from ultra_infer_ort import engine
from ultra_infer_ort.dtypes import AS_BYTES


def runner(
    session: Any, inputs: Sequence[ui.TensorInfo], outputs: Sequence[ui.TensorInfo]
) -> Callable[[Mapping[str, NDArray[Any]]], list[NDArray[Any]]]:
    names = [info.name for info in outputs]
    if not any(info.dtype.name in AS_BYTES for info in (*inputs, *outputs)):
        # The call under the Python wrapper, which would only check the inputs again.
        return functools.partial(_run_bare, session._sess.run, names)

    def run(arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        values = session.run_with_ort_values(names, {name: _to_value(array) for name, array in arrays.items()})
        return [_to_array(value, info) for value, info in zip(values, outputs, strict=True)]

    return run


def _run_bare(run: Any, names: list[str], arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    return run(names, arrays, None)  # type: ignore[no-any-return]


def _to_value(array: NDArray[Any]) -> Any:
    values = engine.module().OrtValue
    if array.dtype.name not in AS_BYTES:
        return values.ortvalue_from_numpy(array)
    value = values.ortvalue_from_shape_and_type(array.shape, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    if array.size:
        data = pack(array)
        ctypes.memmove(value.data_ptr(), data.ctypes.data, min(data.size, value.tensor_size_in_bytes()))
    return value


def _to_array(value: Any, info: ui.TensorInfo) -> NDArray[Any]:
    if info.dtype.name not in AS_BYTES:
        return value.numpy().copy()  # type: ignore[no-any-return]
    size = value.tensor_size_in_bytes()
    return unpack(ctypes.string_at(value.data_ptr(), size) if size else b"", info.dtype, value.shape())
