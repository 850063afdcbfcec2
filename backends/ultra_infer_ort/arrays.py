"""This module passes NumPy arrays into an ONNX Runtime session, and its results back out."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import pack, unpack
from ultra_infer_ort import engine
from ultra_infer_ort.dtypes import AS_BYTES

ArrayRunner: TypeAlias = Callable[[Mapping[str, NDArray[Any]]], list[NDArray[Any]]]
"""A function that takes a model's inputs by name, and returns its outputs in order."""


def make_array_runner(session: Any, inputs: Sequence[ui.TensorInfo], outputs: Sequence[ui.TensorInfo]) -> ArrayRunner:
    """Return the quickest way to run the session on arrays of these types."""
    if any(info.dtype.name in AS_BYTES for info in (*inputs, *outputs)):
        return _converting_runner(session, outputs)
    return _direct_runner(session, outputs)


def _direct_runner(session: Any, outputs: Sequence[ui.TensorInfo]) -> ArrayRunner:
    """Return a runner that hands the arrays to the engine as they are."""
    output_names = [info.name for info in outputs]

    def run(arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return session.run(output_names, arrays)  # type: ignore[no-any-return]

    return run


def _converting_runner(session: Any, outputs: Sequence[ui.TensorInfo]) -> ArrayRunner:
    """Return a runner that goes through OrtValues, which can hold the types that the engine knows no array for."""
    output_names = [info.name for info in outputs]

    def run(arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        input_values = {name: _to_ort_value(array) for name, array in arrays.items()}
        output_values = session.run_with_ort_values(output_names, input_values)
        return [_to_array(value, info) for value, info in zip(output_values, outputs, strict=True)]

    return run


def _to_ort_value(array: NDArray[Any]) -> Any:
    ort = engine.module()
    if array.dtype.name not in AS_BYTES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, onnx_type)
    if array.size:
        packed = pack(array)
        byte_count = min(packed.size, value.tensor_size_in_bytes())
        ctypes.memmove(value.data_ptr(), packed.ctypes.data, byte_count)
    return value


def _to_array(value: Any, info: ui.TensorInfo) -> NDArray[Any]:
    if info.dtype.name not in AS_BYTES:
        return value.numpy().copy()  # type: ignore[no-any-return]
    byte_count = value.tensor_size_in_bytes()
    packed = ctypes.string_at(value.data_ptr(), byte_count) if byte_count else b""
    return unpack(packed, info.dtype, value.shape())
