"""The translation of ONNX's `ValueInfoProto`, which declares a graph's input or output, into a `TensorInfo`."""

import onnx

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.tensor import DYNAMIC, TensorInfo


def has_type(value: onnx.ValueInfoProto) -> bool:
    """Return whether the value declares its type. For a tensor, that includes the type of its elements."""
    kind = value.type.WhichOneof("value")
    if kind == "tensor_type":
        return value.type.tensor_type.elem_type != onnx.TensorProto.UNDEFINED
    return kind is not None


def to_tensor_info(value: onnx.ValueInfoProto) -> TensorInfo:
    """Return the value's name, shape and type. Raise if it has no type, or is a sequence, a map or the like."""
    if not has_type(value):
        raise ModelError(f"the model does not state the type of {value.name!r}")
    kind = str(value.type.WhichOneof("value"))
    if kind != "tensor_type":
        raise UnsupportedError(
            f"{value.name!r} is of ONNX's {kind.removesuffix('_type')} type, and only tensors can be "
            "inputs and outputs. Export the model with tensors there."
        )
    tensor_type = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    if not tensor_type.HasField("shape"):
        return TensorInfo(value.name, None, dtype)
    return TensorInfo(value.name, [_size_of(dimension) for dimension in tensor_type.shape.dim], dtype)


def _size_of(dimension: onnx.TensorShapeProto.Dimension) -> int:
    """Return a dimension's size. It is dynamic if it is a symbol, is left out, or is any negative number."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return DYNAMIC
